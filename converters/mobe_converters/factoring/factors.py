"""One projection of a layer's experts in the `select` form."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from mobe_converters.geometry import Geometry
from mobe_runtime.contract import TILE


@dataclass(frozen=True)
class FactorShape:
    """Experts pick the pool's rows a block at a time, so that kernels gather whole tiles."""

    block: int  # rows
    rank_blocks: int  # that each expert picks
    pool_blocks: int

    @property
    def rank(self) -> int:
        return self.block * self.rank_blocks

    def saving(self, geometry: Geometry) -> int:
        """Parameters fewer than the whole matrices have."""
        coefficients = geometry.experts * geometry.short * self.rank
        return geometry.parameters - coefficients - self.pool_blocks * self.block * geometry.long


@dataclass(frozen=True)
class Factors:
    """Expert e's matrix, with its longer axis last, is coefficients[e] @ pool[index[e]]."""

    coefficients: torch.Tensor  # [experts, short, rank]
    pool: torch.Tensor  # [pool blocks, block, long]
    index: torch.Tensor  # [experts, rank blocks], int32

    def rebuild(self) -> torch.Tensor:
        """[experts, short, long], in fp32."""
        pool = self.pool.float()
        result = pool.new_empty(*self.coefficients.shape[:2], pool.shape[-1])
        for own, blocks, matrix in zip(self.coefficients, self.index, result, strict=True):
            torch.mm(own.float(), pool[blocks].flatten(0, 1), out=matrix)
        return result

    def to(self, device: torch.device) -> "Factors":
        return Factors(*(tensor.to(device) for tensor in vars(self).values()))

    def matrices(self, pool_first: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """The coefficients and the pool as [out, in], with each block padded to a tile."""
        missing = TILE - self.pool.shape[1]
        blocks = self.coefficients.unflatten(-1, (self.index.shape[1], -1))
        own = functional.pad(blocks, (0, missing)).flatten(-2)
        pool = functional.pad(self.pool, (0, 0, 0, missing)).flatten(0, 1)
        return (own, pool) if pool_first else (own.mT, pool.mT)
