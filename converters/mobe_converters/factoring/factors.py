"""One projection of a layer's experts, as coefficients of their own times rows from a pool.

In the `select` form an expert picks its rows. In the `mix` form, the paper's, the pool is a stack
of bases, and an expert's rows are an activation of their weighted sum.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from mobe_converters.geometry import Geometry
from mobe_runtime.contract import TILE

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "tanh": torch.tanh,
    "none": torch.positive,
}


@dataclass(frozen=True)
class FactorShape:
    """Rows come in blocks, so that kernels gather whole tiles."""

    block: int  # rows
    rank_blocks: int  # that each expert uses
    pool_blocks: int
    activation: str | None = None  # of the mix form; None is the select form
    shared_by: tuple[str, ...] = ()  # the matrices that use the pool, if there are several

    @property
    def rank(self) -> int:
        return self.block * self.rank_blocks

    @property
    def bases(self) -> int:
        return self.pool_blocks // self.rank_blocks

    @property
    def usage_size(self) -> int:
        return self.bases if self.activation else self.rank_blocks

    @property
    def sharers(self) -> int:
        return max(1, len(self.shared_by))

    def owner(self, matrix: str) -> str:
        """The matrix that the pool is stored with."""
        return self.shared_by[0] if self.shared_by else matrix

    def saving(self, geometry: Geometry) -> float:
        """Parameters fewer than the whole matrices have. Each sharer pays its part of the pool."""
        own = geometry.short * self.rank + (self.bases if self.activation else 0)
        pool = self.pool_blocks * self.block * geometry.long
        return geometry.parameters - geometry.experts * own - pool / self.sharers


@dataclass(frozen=True)
class Bases:
    """A pool, and how each expert of one layer uses it."""

    pool: torch.Tensor  # [pool blocks, block, long]
    usage: torch.Tensor  # [experts, rank blocks], positions; to mix, [experts, bases], weights
    activation: str | None = None

    def rows(self, experts: int | slice, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """[rank, long] for each of these experts."""
        usage = self.usage[experts]
        if self.activation is None:
            return self.pool[usage].flatten(-3, -2).to(dtype)
        mixed = usage.to(dtype) @ self.pool.to(dtype).reshape(usage.shape[-1], -1)
        rows: torch.Tensor = mixed.unflatten(-1, (-1, self.pool.shape[-1]))
        return _ACTIVATIONS[self.activation](rows)

    def to(self, device: torch.device) -> Bases:
        return Bases(self.pool.to(device), self.usage.to(device), self.activation)


@dataclass(frozen=True)
class Factors:
    """Expert e's matrix, with its longer axis last, is coefficients[e] @ bases.rows(e)."""

    coefficients: torch.Tensor  # [experts, short, rank]
    bases: Bases

    def rebuild(self, experts: slice = slice(None)) -> torch.Tensor:
        """[experts, short, long], in fp32."""
        bases, chosen = self.bases, range(len(self.coefficients))[experts]
        if bases.activation:  # every expert reads all of it
            bases = replace(bases, pool=bases.pool.float())
        shape = len(chosen), self.coefficients.shape[1], bases.pool.shape[-1]
        result = bases.pool.new_empty(shape, dtype=torch.float32)
        for expert, matrix in zip(chosen, result, strict=True):
            torch.mm(self.coefficients[expert].float(), bases.rows(expert), out=matrix)
        return result

    def to(self, device: torch.device) -> Factors:
        return Factors(self.coefficients.to(device), self.bases.to(device))

    def tiled(self) -> Factors:
        """The same matrices, with each block padded to a tile. Every activation keeps a zero."""
        pool = self.bases.pool
        missing = TILE - pool.shape[1]
        if not missing:
            return self
        blocks = self.coefficients.unflatten(-1, (-1, pool.shape[1]))
        return Factors(
            functional.pad(blocks, (0, missing)).flatten(-2),
            replace(self.bases, pool=functional.pad(pool, (0, 0, 0, missing))),
        )

    def matrices(self, pool_first: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """The tiled coefficients and pool, as [out, in]."""
        tiled = self.tiled()
        own, pool = tiled.coefficients, tiled.bases.pool.flatten(0, 1)
        return (own, pool) if pool_first else (own.mT, pool.mT)


def pool_blocks(matrix: torch.Tensor, pool_first: bool, long: int) -> torch.Tensor:
    """A tiled pool, from its matrix as `Factors.matrices` lays it out, with any padding."""
    rows = matrix if pool_first else matrix.mT
    blocks: torch.Tensor = rows[:, :long].unflatten(0, (-1, TILE))
    return blocks
