"""Sorts slots into tiles that each meet one expert. A slot is one token at one of its experts."""

import triton
import triton.language as tl

import kinds
from activations import load_as, store_as
from overlap import take_turn

SPAN = tl.constexpr(4096)
# As products.cpp numbers them: how slots meet experts.
BY_TURNS, ONE_BY_ONE, BY_EXPERT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def count(
    chosen: kinds.Longs, slots: kinds.Count, counts: kinds.Ints, OVERLAPS: tl.constexpr
) -> None:
    take_turn(OVERLAPS)
    expert, found = tl.program_id(0), tl.zeros((SPAN,), tl.int32)
    for first in range(0, slots, SPAN):
        slot = first + tl.arange(0, SPAN)
        found += (tl.load(chosen + slot, slot < slots, -1) == expert).to(tl.int32)
    tl.store(counts + expert, tl.sum(found))


@triton.jit
def place(
    chosen: kinds.Longs,
    slots: kinds.Count,
    counts: kinds.Ints,
    rows: kinds.Count,
    owners: kinds.Ints,
    places: kinds.Ints,
    OVERLAPS: tl.constexpr,
) -> None:
    """`owners` gets the number of tiles, then each one's expert; `places` its slots, or -1."""
    take_turn(OVERLAPS)
    expert, span = tl.program_id(0), tl.arange(0, SPAN)
    start = tl.zeros((), tl.int32)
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
def _fresh(pointer: tl.tensor) -> tl.tensor:
    """Past the nearest cache, which only a wait for the previous kernel is sure to empty."""
    return tl.load(pointer, cache_modifier=".cg")


@triton.jit
def expert_of(
    tile: tl.tensor, sorting: tl.tensor, chosen: tl.tensor, owners: tl.tensor, experts: tl.tensor
) -> tl.tensor:
    """Or -1, for a tile with no work."""
    if sorting == BY_TURNS:
        expert = tile % experts
    elif sorting == ONE_BY_ONE:
        wanted = _fresh(chosen + tile)
        expert = tl.where((wanted >= 0) & (wanted < experts), wanted, -1).to(tl.int32)
    else:
        expert = tl.where(tile < _fresh(owners), _fresh(owners + 1 + tile), -1)
    return expert


@triton.jit
def slots_of(plan: tl.tuple, lane: tl.tensor) -> tl.tensor:
    """In these lanes of a tile, or -1."""
    tile, sorting, places, slots, experts, rows = plan
    turn = (tile // experts * rows + lane) * experts + tile % experts
    slot = tl.where(sorting == BY_TURNS, turn, tl.where(lane == 0, tile, -1))
    slot = tl.load(places + tile * rows + lane, sorting == BY_EXPERT, slot, cache_modifier=".cg")
    return tl.where(slot < slots, slot, -1)


@triton.jit
def combine(
    results: kinds.AlignedMemory,
    result_type: kinds.Count,
    stride: kinds.Padded,
    chosen: kinds.Longs,
    routing: kinds.Floats,
    top_k: kinds.Count,
    experts: kinds.Count,
    outputs: kinds.Memory,
    output_type: kinds.Count,
    size: kinds.Count,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Each token's weighted sum, in a fixed order. An expert that does not exist makes it NaN."""
    take_turn(OVERLAPS)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, top_k, ROWS):
        choice = first + tl.arange(0, ROWS)[:, None]
        slot, is_chosen = token * top_k + choice, choice < top_k
        expert, weight = (
            tl.load(chosen + slot, is_chosen, 0),
            tl.load(routing + slot, is_chosen, 0.0),
        )
        weight = tl.where((expert >= 0) & (expert < experts), weight, float("nan"))
        result = load_as(
            results, result_type, slot * stride + column, is_chosen & (column < stride)
        )
        total += tl.sum(weight * result, 0)
    store_as(outputs, output_type, token * size + column, total, column < size)
