"""Products of activations with packed matrices. BITS and FLOATS are the matrix's encoding."""

import triton
import triton.language as tl

import kinds
from activations import FP32, load_as, rotated, store_as
from overlap import await_previous, start_next, take_turn
from routing import expert_of, slots_of
from tiles import BF16_UNIT, GROUP, TILE, weights

# As products.cpp and operands.h number them.
OWN, POOL_FIRST, POOL_LAST = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
SILU, TANH = tl.constexpr(2), tl.constexpr(3)


@triton.jit
def _within(index: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(index, 0), count - 1)


@triton.jit
def stage(
    inputs: kinds.Memory,
    input_type: kinds.Integer,
    size: kinds.Integer,
    outputs: kinds.AlignedMemory,
    output_type: kinds.Integer,
    padded: kinds.Integer,
    rotate: kinds.Integer,
    COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Pads and turns hidden states as a matrix's columns are."""
    take_turn(OVERLAPS)
    row = tl.program_id(0).to(tl.int64)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    values = load_as(inputs, input_type, row * size + column, column < size)
    if rotate != 0:
        values = rotated(values)
    store_as(outputs, output_type, row * padded + column, values, column < padded)


@triton.jit
def look_up(
    ids: kinds.Longs,
    rows: kinds.Integer,
    outputs: kinds.Floats,
    size: kinds.Integer,
    tiles: kinds.AlignedMemory,
    scales: kinds.Halves,
    levels: kinds.Ints,
    blocks: kinds.Integer,
    BITS: tl.constexpr,
    FLOATS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A token that does not exist gets NaN."""
    take_turn(OVERLAPS)
    token = tl.program_id(0).to(tl.int64)
    wanted = tl.load(ids + token + tl.arange(0, 1))
    row = _within(wanted, rows)
    block = _within(tl.program_id(1) * (COLUMNS // TILE) + tl.arange(0, COLUMNS // TILE), blocks)
    matrix = tiles, scales, levels, blocks
    values = weights(
        matrix, row // TILE, row % TILE, block, block // GROUP, 1, BITS, FLOATS, tl.float32
    )
    if BITS <= 8:
        values = rotated(values)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    values = tl.where((row == wanted)[:, None], values, float("nan"))
    tl.store(outputs + token * size + column, values, column < size)


@triton.jit
def _mixed(
    matrix: tl.tuple,
    pool: tl.tuple,
    panel: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    BITS: tl.constexpr,
    FLOATS: tl.constexpr,
) -> tl.tensor:
    """One expert's weights in the mix form, which are no longer rotated."""
    role, shares, rank, bases, activation = pool
    total = tl.zeros((row.shape[0] * TILE, block.shape[0] * TILE), tl.float32)
    down, across = tl.where(role == POOL_FIRST, rank, 0), tl.where(role == POOL_LAST, rank, 0)
    for basis in range(bases):
        used = block + basis * across
        place = panel + basis * down, row, used, used // GROUP
        part = weights(matrix, *place, TILE, BITS, FLOATS, tl.float32)
        total += tl.load(shares + basis) * part
    if BITS <= 8:
        total = rotated(total)
    if activation == SILU:
        total *= tl.sigmoid(total)
    elif activation == TANH:
        total = 2 * tl.sigmoid(2 * total) - 1
    return total


@triton.jit
def _gated(
    up: tl.tensor,
    gating: tl.tuple,
    offsets: tl.tensor,
    mask: tl.tensor,
    column: tl.tensor,
    size: tl.tensor,
) -> tl.tensor:
    gates, biases, is_biased, slope, limit, shift = gating
    gate = tl.load(gates.to(tl.pointer_type(up.dtype)) + offsets, mask, 0.0).to(tl.float32)
    has_bias = (column < size) & (is_biased != 0)
    gate = tl.minimum(gate + tl.load(biases + column, has_bias, 0.0), limit, tl.PropagateNan.ALL)
    up = up.to(tl.float32) + tl.load(biases + size + column, has_bias, 0.0)
    return (
        gate * tl.sigmoid(slope * gate) * (shift + tl.clamp(up, -limit, limit, tl.PropagateNan.ALL))
    )


@triton.jit
def _finish(
    sums: tl.tensor,
    plan: tl.tuple,
    target: tl.tuple,
    gating: tl.tuple,
    FIRST: tl.constexpr,
    STAGED: tl.constexpr,
    ROTATES: tl.constexpr,
) -> None:
    """Writes [columns, slots], from a tile's FIRST slot: few at a time, to spare registers."""
    COLUMNS: tl.constexpr = sums.shape[0]
    ROWS: tl.constexpr = sums.shape[1]
    if ROWS > TILE:
        early, late = tl.split(tl.permute(tl.reshape(sums, (COLUMNS, 2, ROWS // 2)), (0, 2, 1)))
        _finish(early, plan, target, gating, FIRST, STAGED, ROTATES)
        _finish(late, plan, target, gating, FIRST + ROWS // 2, STAGED, ROTATES)
    else:
        outputs, output_type, size, first, is_gated, rotate = target
        slot = slots_of(plan, tl.arange(0, ROWS) + FIRST)[:, None]
        column = (first + tl.arange(0, COLUMNS))[None, :]
        offsets, mask = slot.to(tl.int64) * size + column, (slot >= 0) & (column < size)
        if output_type == FP32 and tl.float32 != STAGED:
            tl.store(outputs.to(tl.pointer_type(tl.float32)) + offsets, tl.trans(sums), mask)
        else:
            values = tl.trans(sums.to(STAGED))
            if is_gated != 0:
                values = _gated(values, gating, offsets, mask, column, size).to(STAGED)
            if ROTATES and rotate != 0:
                values = rotated(values).to(STAGED)
            tl.store(outputs.to(tl.pointer_type(STAGED)) + offsets, values, mask)


@triton.jit
def multiply(
    inputs: kinds.AlignedMemory,
    steps: kinds.Count,
    repeats: kinds.Count,
    outputs: kinds.AlignedMemory,
    output_type: kinds.Count,
    size: kinds.Padded,
    chosen: kinds.Longs,
    owners: kinds.Ints,
    places: kinds.Ints,
    sorting: kinds.Count,
    slots: kinds.Count,
    experts: kinds.Count,
    tiles: kinds.AlignedMemory,
    scales: kinds.AlignedHalves,
    levels: kinds.Ints,
    panels: kinds.Count,
    blocks: kinds.Count,
    role: kinds.Count,
    index: kinds.Ints,
    mixing: kinds.Floats,
    rank: kinds.Count,
    bases: kinds.Count,
    activation: kinds.Count,
    biases: kinds.Floats,
    is_biased: kinds.Count,
    gates: kinds.AlignedMemory,
    is_gated: kinds.Count,
    slope: kinds.Real,
    limit: kinds.Real,
    shift: kinds.Real,
    rotate: kinds.Count,
    is_beside: kinds.Count,
    BITS: tl.constexpr,
    FLOATS: tl.constexpr,
    STAGED: tl.constexpr,
    MIXES: tl.constexpr,
    GATHERS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A tile of ROWS slots times COLUMNS rows of its expert's matrix, BLOCKS blocks at a time.

    The weights are the tensor cores' left operand, which can stay in registers. A product that
    `is_beside` the kernel before it needs that one's results only when it has its own sums.
    """
    parts = tl.cdiv(size, COLUMNS)
    tile, first = tl.program_id(0) // parts, tl.program_id(0) % parts * COLUMNS
    expert = expert_of(tile, sorting, chosen, owners, experts)
    if expert < 0:
        await_previous(OVERLAPS)
        return
    plan = tile, sorting, places, slots, experts, ROWS
    slot = slots_of(plan, tl.arange(0, ROWS))[:, None]

    row = tl.zeros((COLUMNS // TILE,), tl.int32)
    panel = tl.minimum(first // TILE + tl.arange(0, COLUMNS // TILE), size // TILE - 1)
    usage = index + expert * rank
    if role == OWN:
        panel += expert * panels
    elif role == POOL_FIRST and not MIXES:
        panel = _within(tl.load(usage + panel), panels)
    matrix = tiles, scales, levels, blocks
    if is_beside == 0:
        await_previous(OVERLAPS)
    start_next(OVERLAPS)

    sources = inputs.to(tl.pointer_type(STAGED)) + (slot // repeats).to(tl.int64) * steps * TILE
    sums = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in range(0, steps, BLOCKS):
        block = tl.minimum(step + tl.arange(0, BLOCKS), steps - 1)
        if GATHERS:
            block = _within(tl.load(usage + block), blocks)
        if MIXES:
            pool = role, mixing + expert * bases, rank, bases, activation
            left = _mixed(matrix, pool, panel, row, block, BITS, FLOATS).to(STAGED)
        else:
            # A step lies in one group. But with just one scale for each thread, as in the largest
            # tile, Triton would pass the widened weights through shared memory.
            group = (block if GATHERS or ROWS > TILE else step + tl.arange(0, 1)) // GROUP
            left = weights(matrix, panel, row, block, group, TILE, BITS, FLOATS, STAGED)
        inner = (tl.arange(0, BLOCKS * TILE) + step * TILE)[None, :]
        right = tl.load(sources + inner, (slot >= 0) & (inner < steps * TILE), 0.0)
        sums = tl.dot(left, tl.trans(right), sums, input_precision="tf32")
    if BITS <= 8 and not MIXES:
        sums *= BF16_UNIT

    await_previous(OVERLAPS)
    target = outputs, output_type, size, first, is_gated, rotate
    gating = gates, biases + expert * 2 * size, is_biased, slope, limit, shift
    _finish(sums, plan, target, gating, 0, STAGED, BITS <= 8)
