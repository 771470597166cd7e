"""Rounds one projection of a layer's experts, whole or factored."""

from dataclasses import dataclass

import torch

from mobe_converters.factoring.factors import Factors
from mobe_converters.factoring.metric import LARGEST_COVARIANCE, Metric
from mobe_converters.factoring.solve import ridge_solve
from mobe_converters.quantising.grid import Rounded
from mobe_converters.quantising.rounding import Weighting, round_matrices


@dataclass(frozen=True)
class Widths:
    own: int
    pool: int = 8


def weighting(metric: Metric, projection: str) -> Weighting:
    sides = metric.coloured_hidden(), metric.neuron
    return Weighting(*(sides[::-1] if projection == "down" else sides))


def round_factors(
    factors: Factors, pool_first: bool, widths: Widths, whole: Weighting, scale: torch.Tensor
) -> tuple[Rounded, Rounded]:
    """Gives the coefficients and the pool, laid out as `Factors.matrices` lays them out.

    The pool is rounded first, and the coefficients are solved again against it. `whole` and
    `scale` are the metric of the matrices that the factors stand for.
    """
    own, pool = (m.to(torch.float32, copy=True) for m in factors.matrices(pool_first=True))
    sides = (whole.outputs, whole.inputs) if pool_first else (whole.inputs, whole.outputs)
    short, long = (
        torch.eye(size, device=own.device).expand(len(own), -1, -1) if side is None else side
        for side, size in zip(sides, (own.shape[1], pool.shape[1]), strict=True)
    )
    shares = scale / scale.sum()

    def oriented(matrices: torch.Tensor, bits: int, *metric: torch.Tensor | None) -> Rounded:
        """`metric` is over the rows and the columns of `matrices`, which lie as if pool first."""
        if pool_first:
            return round_matrices(matrices, bits, Weighting(*metric[::-1]))
        return round_matrices(matrices.mT, bits, Weighting(*metric))

    blocks = len(factors.pool)
    rows = torch.arange(len(pool), device=own.device).view(blocks, -1)[factors.index].flatten(1)
    uses = None
    if len(pool) <= LARGEST_COVARIANCE:
        uses = pool.new_zeros(1, len(pool), len(pool))
        for mine, matrix, side, share in zip(rows, own, short, shares, strict=True):
            uses[0, mine[:, None], mine] += share * matrix.mT @ (side.float() @ matrix)
    mean_long = torch.einsum("e,eij->ij", shares, long.float())[None]
    rounded_pool = oriented(pool[None], widths.pool, uses, mean_long)

    values = rounded_pool.values()[0]
    values = (values if pool_first else values.mT)[:, : pool.shape[1]]
    grams = own.new_empty(len(own), own.shape[2], own.shape[2])
    for expert, mine in enumerate(rows):
        kept = values[mine]
        kept_metric = kept @ long[expert].float()
        grams[expert] = kept_metric @ kept.mT
        # Solving for the change leaves the coefficients clear of the ridge.
        missed = own[expert] @ ((pool[mine] - kept) @ kept_metric.mT)
        own[expert] += ridge_solve(missed[None], grams[expert][None])[0]
    rounded_own = oriented(own, widths.own, short, grams)
    return rounded_own, rounded_pool.single()
