"""Rounds one projection of a layer's experts, whole or factored.

Results are laid out as `Factors.matrices` lays them out. `Weightings` called `whole` are those of
the matrices which the factors stand for.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from mobe_converters.factoring.covariances import coloured
from mobe_converters.factoring.factors import Factors, pool_blocks
from mobe_converters.factoring.metric import LARGEST_COVARIANCE, Metric
from mobe_converters.factoring.solve import ridge_solve
from mobe_converters.quantising.grid import Rounded, grid
from mobe_converters.quantising.rounding import Weighting, round_matrices
from mobe_converters.stacks import Room, Stack, joined
from mobe_runtime.contract import TILE

_GATE_RESTORING = 0.5  # of what rounding shrinks. Giving back all of it gains nothing.


@dataclass(frozen=True)
class Widths:
    own: int
    pool: int = 8


@dataclass(frozen=True)
class Weightings:
    """A `Weighting` for each of a layer's experts."""

    inputs: Stack | None = None
    outputs: Stack | None = None

    def of(self, experts: slice) -> Weighting:
        return Weighting(*(None if side is None else side[experts] for side in vars(self).values()))

    def placed(self, room: Room) -> Weightings:
        sides = vars(self).values()
        return Weightings(*(None if side is None else room.placed(side) for side in sides))


def weighting(metric: Metric, projection: str) -> Weightings:
    sides = coloured(metric.hidden, metric.colour), metric.neuron
    return Weightings(*(sides[::-1] if projection == "down" else sides))


def _by_groups(
    experts: int, side: int, bits: int, room: Room, round_group: Callable[[slice], Rounded]
) -> Rounded:
    """`side` is that of the largest matrix that an expert needs."""

    def parts(group: slice) -> list[torch.Tensor]:
        rounded = round_group(group)
        return [rounded.codes.cpu(), rounded.scale.cpu()]

    codes, scale = joined(room.groups((experts, side, side)), parts)
    return Rounded(codes, scale, bits)


def round_whole(matrices: Stack, bits: int, whole: Weightings, room: Room) -> Rounded:
    def round_group(group: slice) -> Rounded:
        return round_matrices(matrices[group].to(room.device), bits, whole.of(group))

    return _by_groups(len(matrices), max(matrices.shape[1:]), bits, room, round_group)


def restored_gate(gate: Rounded) -> Rounded:
    """The best levels shrink weights by their distortion, and a neuron's firing by more."""
    distortion = grid(gate.bits).distortion
    return gate.times(torch.tensor([1 + _GATE_RESTORING * distortion / (1 - distortion)]))


def _short_and_long(factors: Factors, pool_first: bool, whole: Weightings) -> list[Stack]:
    own = factors.coefficients
    sides = (whole.outputs, whole.inputs) if pool_first else (whole.inputs, whole.outputs)
    return [
        torch.eye(size, device=own.device).expand(len(own), -1, -1) if side is None else side
        for side, size in zip(sides, (own.shape[1], factors.bases.pool.shape[2]), strict=True)
    ]


def _round(
    matrices: torch.Tensor, pool_first: bool, bits: int, *metric: torch.Tensor | None
) -> Rounded:
    """`metric` is over the rows and the columns of `matrices`, which lie as if pool first."""
    if pool_first:
        return round_matrices(matrices, bits, Weighting(*metric[::-1]))
    return round_matrices(matrices.mT, bits, Weighting(*metric))


def pool_metric(
    factors: Factors, pool_first: bool, whole: Weightings, scale: torch.Tensor
) -> tuple[torch.Tensor | None, torch.Tensor]:
    """Over the rows of a pool that only these experts use, and over its columns."""
    tiled, (short, long) = factors.tiled(), _short_and_long(factors, pool_first, whole)
    shares, size = scale / scale.sum(), TILE * len(tiled.bases.pool)
    uses = None
    if size <= LARGEST_COVARIANCE and not tiled.bases.activation:
        uses = scale.new_zeros(1, size, size)
        rows = torch.arange(size, device=scale.device).view(-1, TILE)[tiled.bases.usage].flatten(1)
        for mine, own, side, share in zip(rows, tiled.coefficients, short, shares, strict=True):
            uses[0, mine[:, None], mine] += share * own.float().mT @ (side.float() @ own.float())
    columns = scale.new_zeros(1, *long.shape[1:])
    for side, share in zip(long, shares, strict=True):
        columns.addcmul_(side, share)
    return uses, columns


def round_pool(
    factors: Factors, pool_first: bool, bits: int, *metric: torch.Tensor | None
) -> Rounded:
    pool = factors.tiled().bases.pool.flatten(0, 1)
    return _round(pool[None], pool_first, bits, *metric).single()


def round_coefficients(
    factors: Factors, pool_first: bool, bits: int, whole: Weightings, pool: Rounded, room: Room
) -> Rounded:
    """They are first solved again, against the rounded pool."""
    tiled, (short, long) = factors.tiled(), _short_and_long(factors, pool_first, whole)
    rounded = replace(tiled.bases, pool=pool_blocks(pool.values(), pool_first, long.shape[1]))

    def round_group(group: slice) -> Rounded:
        own = tiled.coefficients[group].to(torch.float32, copy=True)
        grams = own.new_empty(len(own), own.shape[2], own.shape[2])
        for expert, mine, gram in zip(range(group.start, group.stop), own, grams, strict=True):
            kept = rounded.rows(expert)
            kept_metric = kept @ long[expert].float()
            torch.mm(kept_metric, kept.mT, out=gram)
            # Solving for the change leaves the coefficients clear of the ridge.
            missed = mine @ ((tiled.bases.rows(expert) - kept) @ kept_metric.mT)
            mine += ridge_solve(missed[None], gram[None])[0]
        return _round(own, pool_first, bits, short[group], grams)

    return _by_groups(len(short), short.shape[1], bits, room, round_group)
