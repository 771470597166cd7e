"""Products of activations with packed matrices. BITS and FLOATS are the matrix's encoding."""

import triton
import triton.language as tl

import kinds
from tiles import TILE, load_as, rotated, store_as, weights

# As products.cpp and operands.h number them.
OWN, POOL_FIRST, POOL_LAST = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
CLAMPED_GATING = tl.constexpr(2)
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
) -> None:
    """Pads and turns hidden states as a matrix's columns are."""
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
    group_shift: kinds.Integer,
    BITS: tl.constexpr,
    FLOATS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A token that does not exist gets NaN."""
    token = tl.program_id(0).to(tl.int64)
    wanted = tl.load(ids + token + tl.arange(0, 1))
    row = _within(wanted, rows)
    block = _within(tl.program_id(1) * (COLUMNS // TILE) + tl.arange(0, COLUMNS // TILE), blocks)
    matrix = tiles, scales, levels, blocks, group_shift
    values = weights(matrix, row // TILE, row % TILE, block, BITS, FLOATS)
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
    total = tl.zeros((row.shape[0], block.shape[0] * TILE), tl.float32)
    down, across = tl.where(role == POOL_FIRST, rank, 0), tl.where(role == POOL_LAST, rank, 0)
    for basis in range(bases):
        part = weights(matrix, panel + basis * down, row, block + basis * across, BITS, FLOATS)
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
    gate: tl.tensor, up: tl.tensor, gating: tl.tensor, slope: tl.tensor, limit: tl.tensor
) -> tl.tensor:
    if gating == CLAMPED_GATING:
        # Comparisons keep a NaN, where a minimum would drop it.
        gate = tl.where(gate > limit, limit, gate)
        up = 1 + tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        neurons = gate * tl.sigmoid(slope * gate) * up
    else:
        neurons = gate * tl.sigmoid(gate) * up
    return neurons


@triton.jit
def multiply(
    inputs: kinds.AlignedMemory,
    steps: kinds.Integer,
    repeats: kinds.Integer,
    outputs: kinds.Memory,
    output_type: kinds.Integer,
    size: kinds.Integer,
    chosen: kinds.Longs,
    owners: kinds.Ints,
    places: kinds.Ints,
    is_routed: kinds.Integer,
    slots: kinds.Integer,
    experts: kinds.Integer,
    tiles: kinds.AlignedMemory,
    scales: kinds.Halves,
    levels: kinds.Ints,
    panels: kinds.Integer,
    blocks: kinds.Integer,
    group_shift: kinds.Integer,
    role: kinds.Integer,
    index: kinds.Ints,
    mixing: kinds.Floats,
    rank: kinds.Integer,
    bases: kinds.Integer,
    activation: kinds.Integer,
    biases: kinds.Floats,
    is_biased: kinds.Integer,
    gates: kinds.Memory,
    gating: kinds.Integer,
    slope: kinds.Real,
    limit: kinds.Real,
    rotate: kinds.Integer,
    BITS: tl.constexpr,
    FLOATS: tl.constexpr,
    STAGED: tl.constexpr,
    MIXES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """A tile of ROWS slots times COLUMNS rows of its expert's matrix, BLOCKS blocks at a time.

    One slot is bound by memory, and sums in registers. More go through the tensor cores, with the
    weights as the left operand, which can stay in registers.
    """
    tile, lane = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)
    if is_routed == 0:
        expert = tile % experts
        slot = (tile // experts * ROWS + lane) * experts + expert
    elif ROWS == 1:
        expert = _within(tl.load(chosen + tile), experts)
        slot = tile + lane
    else:
        is_used = tile < tl.load(owners)
        expert = tl.load(owners + 1 + tile, is_used, -1).to(tl.int64)
        slot = tl.load(places + tile * ROWS + lane, is_used, -1).to(tl.int64)
    if expert < 0:
        return
    is_present = (slot >= 0) & (slot < slots)

    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    panel, row = _within(column // TILE, tl.cdiv(size, TILE)), column % TILE
    if role == OWN:
        panel += expert * panels
    elif role == POOL_FIRST and not MIXES:
        panel = _within(tl.load(index + expert * rank + panel), panels)
    matrix = tiles, scales, levels, blocks, group_shift
    sources = inputs.to(tl.pointer_type(STAGED)) + (slot // repeats * steps * TILE)[:, None]

    sums = tl.zeros((COLUMNS, BLOCKS * TILE if ROWS == 1 else ROWS), tl.float32)
    for step in range(0, steps, BLOCKS):
        block = _within(step + tl.arange(0, BLOCKS), steps)
        if MIXES:
            pool = role, mixing + expert * bases, rank, bases, activation
            left = _mixed(matrix, pool, panel, row, block, BITS, FLOATS)
        else:
            used = tl.load(index + expert * rank + block, role == POOL_LAST, 0)
            block = tl.where(role == POOL_LAST, _within(used, blocks), block)
            left = weights(matrix, panel, row, block, BITS, FLOATS)
        inner = (tl.arange(0, BLOCKS * TILE) + step * TILE)[None, :]
        right = tl.load(sources + inner, is_present[:, None] & (inner < steps * TILE), 0.0)
        if ROWS == 1:
            sums += left * right.to(tl.float32)
        else:
            sums = tl.dot(left.to(STAGED), tl.trans(right), sums, input_precision="tf32")
    values = tl.sum(sums, 1)[None, :] if ROWS == 1 else tl.trans(sums)

    offsets = slot[:, None] * size + column[None, :]
    mask = is_present[:, None] & (column < size)[None, :]
    if is_biased != 0:
        values += tl.load(biases + expert * 2 * size + column, column < size, 0.0)[None, :]
    if gating != 0:
        gate = tl.load(gates.to(tl.pointer_type(STAGED)) + offsets, mask, 0.0).to(tl.float32)
        values = _gated(gate, values, gating, slope, limit)
    if rotate != 0:
        values = rotated(values)
    store_as(outputs, output_type, offsets, values, mask)
