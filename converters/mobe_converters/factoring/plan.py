"""Which matrices to factor, and how large a pool each gets."""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from mobe_converters.factoring.factors import FactorShape
from mobe_converters.geometry import Geometry
from mobe_runtime.contract import TILE
from mobe_runtime.errors import MobeError

Key = TypeVar("Key", bound=tuple[int, str])

TOLERANCE = 0.005  # of the model's parameters
# Saving less than this share of the most a matrix can is no cheaper by the parameter, and makes
# more matrices to fit and larger pools to read.
_LEAST_SHARE = 0.65
# Layer 0 reads little but token identities, so its fit holds only for the vocabulary that
# calibration saw. A rare first token can then fail to make an attention sink, which ruins a text.
_FIRST_LAYER_RISK = 4.0


def _loss_ratio(share: float) -> float:
    """A fit's loss over its rough loss, by its share of the saving that one basis gives.

    The curve follows measurements on Granite with 1, 2, 4 and 6 bases.
    """
    return 0.34 * share + 0.66 * share**9


@dataclass(frozen=True)
class Budget:
    """So many parameters to remove from so many matrices of one geometry."""

    geometry: Geometry
    matrices: int
    parameters: int  # of the whole model
    reduction: float

    def __post_init__(self) -> None:
        most = max(0, self.matrices * self.smallest.saving(self.geometry)) / self.parameters
        if self.reduction > most + TOLERANCE:
            raise MobeError(
                f"--reduction {self.reduction} is more than this model allows: factoring all its "
                f"experts removes {math.floor(most * 1000) / 1000} of its parameters."
            )

    @property
    def smallest(self) -> FactorShape:
        """One basis, which every expert uses."""
        geometry = self.geometry
        # Nearly square experts need a lower rank, or their coefficients alone save nothing.
        rank = max(1, min(geometry.short, geometry.long // 2))
        if rank > TILE and rank < geometry.short:
            rank -= rank % TILE
        # Only toy models need blocks below a tile to meet the tolerance.
        limit = max(1, min(TILE, int(2 * TOLERANCE * self.parameters / geometry.long)))
        blocks = math.ceil(rank / limit)
        return FactorShape(rank // blocks, blocks, blocks)

    def plan(self, rough_losses: Mapping[Key, float]) -> dict[Key, FactorShape]:
        """Takes the cheapest parameters first. Matrices that it leaves out stay whole."""
        smallest = self.smallest
        most, step = smallest.saving(self.geometry), smallest.block * self.geometry.long
        if most <= 0:
            return {}
        rough_losses = {
            key: rough * (_FIRST_LAYER_RISK if key[0] == 0 else 1)
            for key, rough in rough_losses.items()
        }

        def loss(extra_blocks: int) -> float:
            return _loss_ratio(1 - extra_blocks * step / most)

        first_extra = int((1 - _LEAST_SHARE) * most / step)
        entry_price = loss(first_extra) / (most - first_extra * step)
        offers = [(rough * entry_price, key) for key, rough in rough_losses.items()]
        heapq.heapify(offers)
        extra: dict[Key, int] = {}  # pool blocks beyond one basis
        remaining = self.reduction * self.parameters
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
        return {
            key: FactorShape(smallest.block, smallest.rank_blocks, smallest.pool_blocks + blocks)
            for key, blocks in extra.items()
        }
