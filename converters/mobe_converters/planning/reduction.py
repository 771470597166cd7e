"""Which matrices to factor for a given reduction, and how large a pool each gets."""

import heapq
import math
from collections.abc import Mapping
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
_OFFERED_SHARES = (_LEAST_SHARE, 0.6, 0.7, 0.8, 0.9, 1.0)


@dataclass(frozen=True)
class Budget:
    """So many matrices of one geometry, from which to remove parameters."""

    geometry: Geometry
    matrices: int
    parameters: int  # of the whole model

    @cached_property
    def smallest(self) -> FactorShape:
        """One basis, which every expert uses."""
        geometry = self.geometry
        # Nearly square experts need a lower rank, or their coefficients alone save nothing.
        rank = max(1, min(int(_RANK_SHARE * geometry.short), geometry.long // 2))
        if rank > TILE:
            rank -= rank % TILE
        # Only toy models need blocks below a tile to meet the tolerance.
        limit = max(1, min(TILE, int(2 * TOLERANCE * self.parameters / geometry.long)))
        blocks = math.ceil(rank / limit)
        return FactorShape(rank // blocks, blocks, blocks)

    @property
    def _most(self) -> int:
        return self.smallest.saving(self.geometry)

    @property
    def limit(self) -> float:
        return max(0, self.matrices * self._most) / self.parameters

    @property
    def _step(self) -> int:
        return self.smallest.block * self.geometry.long

    def _shape(self, extra_blocks: int) -> FactorShape:
        return replace(self.smallest, pool_blocks=self.smallest.pool_blocks + extra_blocks)

    def _extra_blocks(self, share: float) -> int:
        return int((1 - share) * self._most / self._step)

    def shapes(self) -> list[FactorShape]:
        """A spread of those that are worth having."""
        extras = {self._extra_blocks(share) for share in _OFFERED_SHARES}
        return [self._shape(extra) for extra in sorted(extras)] if self._most > 0 else []

    def loss_ratio(self, shape: FactorShape) -> float:
        """A fit's loss over its rough loss. The curve follows measurements on Granite."""
        share = shape.saving(self.geometry) / self._most
        return float(0.385 * share**1.65 + 0.615 * share**17)

    def plan(self, rough_losses: Mapping[str, float], reduction: float) -> dict[str, FactorShape]:
        """Takes the cheapest parameters first. Matrices that it leaves out stay whole."""
        most, step, limit = self._most, self._step, self.limit
        if reduction > limit + TOLERANCE:
            raise MobeError(
                f"--reduction {reduction} is more than this model allows: factoring all its "
                f"experts removes {math.floor(limit * 1000) / 1000} of its parameters."
            )
        if most <= 0:
            return {}

        def loss(extra_blocks: int) -> float:
            return self.loss_ratio(self._shape(extra_blocks))

        first_extra = self._extra_blocks(_LEAST_SHARE)
        entry_price = loss(first_extra) / (most - first_extra * step)
        offers = [(rough * entry_price, key) for key, rough in rough_losses.items()]
        heapq.heapify(offers)
        extra: dict[str, int] = {}  # pool blocks beyond one basis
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
