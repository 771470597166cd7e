"""Causal attention over an fp16 cache. The queries that share a key head are worked together."""

import triton
import triton.language as tl

import kinds
from overlap import take_turn

SPAN = tl.constexpr(64)  # of a head, at a time
SPARE = tl.constexpr(16)  # floats after a partial sum, which keep the next one aligned
LOWEST = tl.constexpr(-2e38)  # below any bias
UNSEEN = tl.constexpr(-3e38)
LARGEST_HALF = tl.constexpr(65504.0)


@triton.jit
def _past_length(
    last: tl.tensor, length: tl.tensor, total: tl.tensor, past_capacity: tl.tensor
) -> tl.tensor:
    """Held within the cache, whatever `last` says."""
    most = tl.minimum(past_capacity, total - length)
    return tl.minimum(tl.maximum(tl.load(last).to(tl.int64) + 1 - length, 0), most).to(tl.int32)


@triton.jit
def _narrowed(values: tl.tensor) -> tl.tensor:
    return tl.clamp(values, -LARGEST_HALF, LARGEST_HALF, tl.PropagateNan.ALL).to(tl.float16)


@triton.jit
def append(
    added: kinds.Floats,
    past: kinds.Halves,
    present: kinds.Halves,
    in_place: kinds.Integer,
    last: kinds.Ints,
    length: kinds.Integer,
    total: kinds.Integer,
    past_capacity: kinds.Integer,
    capacity: kinds.Integer,
    cached_heads: kinds.Integer,
    size: kinds.Integer,
    OVERLAPS: tl.constexpr,
) -> None:
    """One position of one head: of the new tokens if `in_place`, or else of the whole cache."""
    take_turn(OVERLAPS)
    cache = tl.program_id(1).to(tl.int64)
    row, head = cache // cached_heads, cache % cached_heads
    before = _past_length(last + row, length, total, past_capacity)
    position = tl.program_id(0) + before * in_place
    token = position - before
    source = ((row * length + token) * cached_heads + head) * size
    for first in range(0, size, SPAN):
        column = first + tl.arange(0, SPAN)
        is_new = (column < size) & (token >= 0) & (token < length)
        new = _narrowed(tl.load(added + source + column, is_new, 0.0))
        is_old = (column < size) & (token < 0)
        old = tl.load(past + (cache * past_capacity + position) * size + column, is_old, 0.0)
        target = present + (cache * capacity + position) * size + column
        tl.store(target, tl.where(is_old, old, new), column < size)


@triton.jit
def attend(
    queries: kinds.AlignedFloats,
    keys: kinds.AlignedHalves,
    values: kinds.AlignedHalves,
    bias: kinds.Floats,
    partial: kinds.AlignedFloats,
    stride: kinds.Padded,
    last: kinds.Ints,
    length: kinds.Count,
    total: kinds.Count,
    past_capacity: kinds.Count,
    capacity: kinds.Count,
    heads: kinds.Count,
    cached_heads: kinds.Count,
    eighths: kinds.Count,
    window: kinds.Count,
    splits: kinds.Count,
    scale: kinds.Real,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
    IS_DEEP: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """ROWS queries and COLUMNS of their values, over one split of the keys.

    For each query and split, `partial` gets the weighted sum, the peak score and the total weight.
    The queries stay in registers, unless a head IS_DEEP: longer than COLUMNS.
    """
    take_turn(OVERLAPS)
    size, group = eighths * 8, heads // cached_heads  # so that loads are known to be aligned
    cache = tl.program_id(1).to(tl.int64)
    row, head = (tl.program_id(1) // cached_heads).to(tl.int64), tl.program_id(1) % cached_heads
    split, part = tl.program_id(2) % splits, tl.program_id(2) // splits
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest work first
    query = tl.minimum(tile * ROWS + tl.arange(0, ROWS), length * group - 1)
    places = (row * length + query // group) * heads + head * group + query % group
    positions = _past_length(last + row, length, total, past_capacity) + query // group
    begin, end = tl.maximum(tl.min(positions) + 1 - window, 0), tl.max(positions) + 1
    share = tl.cdiv(end - begin, splits * KEYS) * KEYS
    begin += split * share
    end = tl.minimum(end, begin + share)

    column = (part * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    peaks, totals = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    queries += places[:, None] * size
    if not IS_DEEP:
        held = _narrowed(scale * tl.load(queries + column, column < size, 0.0))
    for first in range(begin, end, KEYS):
        key = first + tl.arange(0, KEYS)
        stored, is_stored = ((cache * capacity + key) * size)[:, None], (key < end)[:, None]
        if IS_DEEP:
            scores = tl.zeros((ROWS, KEYS), tl.float32)
            for start in range(0, size, SPAN):
                inner = (start + tl.arange(0, SPAN))[None, :]
                left = _narrowed(scale * tl.load(queries + inner, inner < size, 0.0))
                right = tl.load(keys + stored + inner, is_stored & (inner < size), 0.0)
                scores = tl.dot(left, tl.trans(right), scores)
        else:
            right = tl.load(keys + stored + column, is_stored & (column < size), 0.0)
            scores = tl.dot(held, tl.trans(right))
        scores += tl.load(bias + row * total + key, key < end, 0.0)[None, :]
        distance = positions[:, None] - key[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, UNSEEN)
        highest = tl.maximum(peaks, tl.max(scores, 1))
        kept, terms = tl.exp(peaks - highest), tl.exp(scores - highest[:, None])
        peaks, totals = highest, totals * kept + tl.sum(terms, 1)
        value = tl.load(values + stored + column, is_stored & (column < size), 0.0)
        sums = tl.dot(terms.to(tl.float16), value, sums * kept[:, None])

    target = partial + (places * splits + split) * stride
    tl.store(target[:, None] + column, sums, column < stride - SPARE)
    tl.store(target + stride - 2, peaks, part == 0)
    tl.store(target + stride - 1, totals, part == 0)


@triton.jit
def merge(
    partial: kinds.AlignedFloats,
    stride: kinds.Padded,
    sinks: kinds.Floats,
    has_sinks: kinds.Count,
    outputs: kinds.Floats,
    heads: kinds.Count,
    value_size: kinds.Count,
    splits: kinds.Count,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Joins a query's sink and its splits, ROWS at a time."""
    take_turn(OVERLAPS)
    place = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    peak = tl.load(sinks + place % heads, has_sinks != 0, LOWEST)
    total, sums = tl.full((), 1.0, tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, splits, ROWS):
        split = first + tl.arange(0, ROWS)[:, None]
        source, exists = partial + (place * splits + split) * stride, split < splits
        peaks = tl.load(source + stride - 2, exists, UNSEEN)
        highest = tl.maximum(peak, tl.max(peaks))
        kept, shares = tl.exp(peak - highest), tl.exp(peaks - highest)
        parts = tl.load(source + column, exists & (column < stride - SPARE), 0.0)
        totals = tl.load(source + stride - 1, exists, 0.0)
        sums = sums * kept + tl.sum(shares * parts, 0)
        peak, total = highest, total * kept + tl.sum(shares * totals)
    tl.store(outputs + place * value_size + column, sums / total, column < value_size)
