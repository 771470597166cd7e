"""Which matrices to factor for a given reduction, and how large a pool each gets."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from mobe_converters.factoring.factors import FactorShape
from mobe_converters.geometry import Geometry
from mobe_runtime.contract import TILE
from mobe_runtime.errors import MobeError

TOLERANCE = 0.005  # of the model's parameters
_RANK_SHARE = 7 / 8  # of the shorter side: its last directions are worth less than a larger pool
# Saving less than this share of the most a matrix can is little cheaper by the parameter, and
# makes more matrices to fit and larger pools to read.
_LEAST_SHARE = 0.5
_MIXING_LOSS = 1.35  # beside the select form's, at equal parameters
_OFFERED_SHARES = (_LEAST_SHARE, 0.6, 0.7, 0.8, 0.9, 1.0)


@dataclass(frozen=True)
class Budget:
    """So many matrices of one geometry, from which to remove parameters."""

    geometry: Geometry
    matrices: int
    parameters: int  # of the whole model
    rank: int | None = None
    activation: str | None = None  # of the mix form

    @cached_property
    def smallest(self) -> FactorShape:
        """One basis, which every expert uses."""
        geometry = self.geometry
        share = 1 if self.activation else _RANK_SHARE  # the paper's rank is the shorter side
        # Nearly square experts need a lower rank, or their coefficients alone save nothing.
        rank = self.rank or max(1, min(int(share * geometry.short), geometry.long // 2))
        if self.rank and (rank > geometry.short or (rank > TILE and rank % TILE)):
            raise MobeError(
                f"--rank must be at most {geometry.short}, the experts' shorter side, and above "
                f"{TILE} a multiple of {TILE}. {rank} is not."
            )
        if rank > TILE:
            rank -= rank % TILE
        # Only toy models need blocks below a tile to meet the tolerance.
        limit = max(1, min(TILE, int(2 * TOLERANCE * self.parameters / geometry.long)))
        blocks = math.ceil(rank / (TILE if self.activation else limit))
        while self.rank and rank % blocks:
            blocks += 1
        return FactorShape(rank // blocks, blocks, blocks, self.activation)

    @cached_property
    def _most(self) -> float:
        return self.smallest.saving(self.geometry)

    @property
    def limit(self) -> float:
        return max(0, self.matrices * self._most) / self.parameters

    @cached_property
    def _step(self) -> float:
        return self._most - self._shape(1).saving(self.geometry)

    def _shape(self, extra: int) -> FactorShape:
        """A pool grows by blocks, or in the mix form by whole bases."""
        smallest = self.smallest
        blocks = extra * (smallest.rank_blocks if self.activation else 1)
        return replace(smallest, pool_blocks=smallest.pool_blocks + blocks)

    def _extra(self, share: float) -> int:
        return int((1 - share) * self._most / self._step)

    def with_bases(self, bases: int) -> FactorShape:
        shape = replace(self.smallest, pool_blocks=bases * self.smallest.rank_blocks)
        if shape.saving(self.geometry) <= 0:
            raise MobeError(
                f"--bases {bases} of rank {shape.rank} would make the model larger. "
                "Lower --bases or --rank."
            )
        return shape

    def shapes(self) -> list[FactorShape]:
        """A spread of those that are worth having."""
        extras = {self._extra(share) for share in _OFFERED_SHARES}
        return [self._shape(extra) for extra in sorted(extras)] if self._most > 0 else []

    def loss_ratio(self, shape: FactorShape) -> float:
        """A fit's loss over its rough loss. The curve follows measurements on Granite."""
        share = min(1, max(0, shape.saving(self.geometry) / max(1, self._most)))
        form = _MIXING_LOSS if shape.activation else 1
        return float(form * (0.385 * share**1.65 + 0.615 * share**17))

    def _require(self, reduction: float) -> None:
        if reduction > self.limit + TOLERANCE:
            raise MobeError(
                f"--reduction {reduction} is more than this model allows: factoring all that can "
                f"be factored removes {math.floor(self.limit * 1000) / 1000} of its parameters."
            )

    def spread(self, names: Sequence[str], reduction: float) -> dict[str, FactorShape]:
        """Pools as even as the reduction allows, as in the paper. The first are the larger."""
        self._require(reduction)
        if self._most <= 0 or not reduction:
            return {}
        extra = round(max(0, self.limit - reduction) * self.parameters / self._step)
        each, left = divmod(extra, len(names))
        return {name: self._shape(each + (i < left)) for i, name in enumerate(names)}

    def plan(self, rough_losses: Mapping[str, float], reduction: float) -> dict[str, FactorShape]:
        """Takes the cheapest parameters first. Matrices that it leaves out stay whole."""
        self._require(reduction)
        most, step = self._most, self._step
        if most <= 0:
            return {}

        def loss(extra: int) -> float:
            return self.loss_ratio(self._shape(extra))

        first_extra = self._extra(_LEAST_SHARE)
        entry_price = loss(first_extra) / (most - first_extra * step)
        offers = [(rough * entry_price, key) for key, rough in rough_losses.items()]
        heapq.heapify(offers)
        extra: dict[str, int] = {}  # steps of the pool beyond one basis
        remaining = reduction * self.parameters
        while offers and remaining > step / 2:
            _, key = heapq.heappop(offers)
            if key in extra:
                extra[key] -= 1
                remaining -= step
            else:
                extra[key] = max(first_extra, round((most - remaining) / step))
                remaining -= most - extra[key] * step
            if extra[key]:
                price = (loss(extra[key] - 1) - loss(extra[key])) / step
                heapq.heappush(offers, (rough_losses[key] * price, key))
        return {key: self._shape(blocks) for key, blocks in extra.items()}
