"""Sorts slots into tiles that each meet one expert. A slot is one token at one of its experts."""

import triton
import triton.language as tl

import kinds
from tiles import load_as, store_as

SPAN = tl.constexpr(1024)


@triton.jit
def count(chosen: kinds.Longs, slots: kinds.Integer, counts: kinds.Ints) -> None:
    expert, found = tl.program_id(0), tl.zeros((SPAN,), tl.int32)
    for first in range(0, slots, SPAN):
        slot = first + tl.arange(0, SPAN)
        found += (tl.load(chosen + slot, slot < slots, -1) == expert).to(tl.int32)
    tl.store(counts + expert, tl.sum(found))


@triton.jit
def place(
    chosen: kinds.Longs,
    slots: kinds.Integer,
    counts: kinds.Ints,
    rows: kinds.Integer,
    owners: kinds.Ints,
    places: kinds.Ints,
) -> None:
    """`owners` gets the number of tiles, then each one's expert; `places` its slots, or -1."""
    expert, span = tl.program_id(0), tl.arange(0, SPAN)
    start = tl.zeros((), tl.int64)
    for first in range(0, expert, SPAN):
        earlier = tl.load(counts + first + span, first + span < expert, 0)
        start += tl.sum(tl.cdiv(earlier, rows))
    end = start + tl.cdiv(tl.load(counts + expert), rows)
    if expert == tl.num_programs(0) - 1:
        tl.store(owners, end)
    for tile in range(start, end, SPAN):
        tl.store(owners + 1 + tile + span, expert, tile + span < end)
    filled = start * rows
    for slot in range(0, slots, SPAN):
        is_own = tl.load(chosen + slot + span, slot + span < slots, -1) == expert
        ranks = tl.cumsum(is_own.to(tl.int32), 0)
        tl.store(places + filled + ranks - 1, slot + span, is_own)
        filled += tl.max(ranks)
    tl.store(places + filled + span, -1, filled + span < end * rows)


@triton.jit
def combine(
    results: kinds.AlignedMemory,
    result_type: kinds.Integer,
    stride: kinds.Integer,
    chosen: kinds.Longs,
    routing: kinds.Floats,
    top_k: kinds.Integer,
    experts: kinds.Integer,
    outputs: kinds.Memory,
    output_type: kinds.Integer,
    size: kinds.Integer,
    COLUMNS: tl.constexpr,
) -> None:
    """Each token's weighted sum, in a fixed order. An expert that does not exist makes it NaN."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for slot in range(token * top_k, (token + 1) * top_k):
        expert = tl.load(chosen + slot)
        weight = tl.where((expert >= 0) & (expert < experts), tl.load(routing + slot), float("nan"))
        total += weight * load_as(results, result_type, slot * stride + column, column < size)
    store_as(outputs, output_type, token * size + column, total, column < size)
