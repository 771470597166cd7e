"""Rounds one projection of a layer's experts, whole or factored.

Results are laid out as `Factors.matrices` lays them out. A `Weighting` called `whole` is that of
the matrices which the factors stand for.
"""

from dataclasses import dataclass, replace

import torch

from mobe_converters.factoring.factors import Factors, pool_blocks
from mobe_converters.factoring.metric import LARGEST_COVARIANCE, Metric
from mobe_converters.factoring.solve import ridge_solve
from mobe_converters.quantising.grid import Rounded
from mobe_converters.quantising.rounding import Weighting, round_matrices
from mobe_runtime.contract import TILE


@dataclass(frozen=True)
class Widths:
    own: int
    pool: int = 8


def weighting(metric: Metric, projection: str) -> Weighting:
    sides = metric.coloured_hidden(), metric.neuron
    return Weighting(*(sides[::-1] if projection == "down" else sides))


def _short_and_long(factors: Factors, pool_first: bool, whole: Weighting) -> list[torch.Tensor]:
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
    factors: Factors, pool_first: bool, whole: Weighting, scale: torch.Tensor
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
    return uses, torch.einsum("e,eij->ij", shares, long.float())[None]


def round_pool(
    factors: Factors, pool_first: bool, bits: int, *metric: torch.Tensor | None
) -> Rounded:
    pool = factors.tiled().bases.pool.flatten(0, 1).float()
    return _round(pool[None], pool_first, bits, *metric).single()


def round_coefficients(
    factors: Factors, pool_first: bool, bits: int, whole: Weighting, pool: Rounded
) -> Rounded:
    """They are first solved again, against the rounded pool."""
    tiled, (short, long) = factors.tiled(), _short_and_long(factors, pool_first, whole)
    own = tiled.coefficients.to(torch.float32, copy=True)
    rounded = replace(tiled.bases, pool=pool_blocks(pool.values(), pool_first, long.shape[1]))
    grams = own.new_empty(len(own), own.shape[2], own.shape[2])
    for expert in range(len(own)):
        kept = rounded.rows(expert)
        kept_metric = kept @ long[expert].float()
        grams[expert] = kept_metric @ kept.mT
        # Solving for the change leaves the coefficients clear of the ridge.
        missed = own[expert] @ ((tiled.bases.rows(expert) - kept) @ kept_metric.mT)
        own[expert] += ridge_solve(missed[None], grams[expert][None])[0]
    return _round(own, pool_first, bits, short, grams)
