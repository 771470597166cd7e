"""Matrices to the tiled layout that the kernels and the function bodies read.

A matrix [..., rows, columns] is padded with zeros to whole tiles of 32 by 32, and becomes
[..., row tile, column tile, 32 / L, 32 rows, L], where L values make four bytes. A row's L
neighbours are what one lane of a dot-product instruction takes, on x86, Arm and tensor cores.
"""

from dataclasses import dataclass

import torch
from torch.nn import functional

from mobe_converters.devices import float_dtype
from mobe_converters.factoring.factors import Factors
from mobe_converters.options import DTYPES
from mobe_runtime.contract import TILE

GROUP_SIZE = 64  # columns that share a scale
ZERO_POINT = 128
_LARGEST_LEVEL = 127
_PIECE_ELEMENTS = 2**21  # packed at a time, so that temporaries stay small


@dataclass(frozen=True)
class Packed:
    weight: torch.Tensor
    scale: torch.Tensor | None  # [..., row tile, group, 32 rows] in fp16, for integer weights


@dataclass(frozen=True)
class PackedProjection:
    own: Packed
    pool: Packed | None = None
    index: torch.Tensor | None = None


def bytes_per_weight(precision: str) -> float:
    return float_dtype(precision).itemsize if precision in DTYPES else 1 + 2 / GROUP_SIZE


def _padded(tensor: torch.Tensor, axis: int, multiple: int) -> torch.Tensor:
    """`axis` counts from the end."""
    missing = -tensor.shape[axis] % multiple
    return functional.pad(tensor, (0, 0) * (-axis - 1) + (0, missing)) if missing else tensor


def _tiled(panels: torch.Tensor) -> torch.Tensor:
    lane = 4 // panels.element_size()
    split = panels.reshape(len(panels), TILE, -1, TILE // lane, lane)
    return split.permute(0, 2, 3, 1, 4).contiguous()


def _quantise(panels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Rounds [panels, 32, columns] to the nearest levels."""
    groups = _padded(panels, -1, GROUP_SIZE).unflatten(-1, (-1, GROUP_SIZE))
    exact = groups.abs().amax(-1) / _LARGEST_LEVEL
    scale = exact.half()
    # Rounded up, so that the largest weight is never clipped where fp16 is coarse.
    scale = torch.where(scale < exact, scale.nextafter(scale.new_tensor(torch.inf)), scale)
    levels = (groups / scale.float().clamp(min=1e-30)[..., None]).round_().add_(ZERO_POINT)
    return levels.to(torch.uint8).flatten(-2)[..., : panels.shape[-1]], scale.mT


def pack(matrix: torch.Tensor, precision: str) -> Packed:
    padded = _padded(_padded(matrix, -1, TILE), -2, TILE)
    panels = padded.reshape(-1, TILE, padded.shape[-1])
    weights, scales = [], []
    for piece in panels.split(max(1, _PIECE_ELEMENTS // panels[0].numel())):
        if precision in DTYPES:
            values = piece.to(float_dtype(precision))
        else:
            values, scale = _quantise(piece.float())
            scales.append(scale)
        weights.append(_tiled(values))
    leading = (*matrix.shape[:-2], -1)
    return Packed(
        torch.cat(weights).unflatten(0, leading),
        torch.cat(scales).unflatten(0, leading) if scales else None,
    )


def pack_projection(
    stored: torch.Tensor | Factors, pool_first: bool, precision: str
) -> PackedProjection:
    """Each matrix is turned to [out, in], and each block of the pool fills one tile's side."""
    if isinstance(stored, torch.Tensor):
        return PackedProjection(pack(stored, precision))
    blocks = stored.coefficients.unflatten(-1, (stored.index.shape[1], -1))
    own = _padded(blocks, -1, TILE).flatten(-2)
    pool = _padded(stored.pool, -2, TILE).flatten(0, 1)
    if not pool_first:
        own, pool = own.mT, pool.mT
    return PackedProjection(pack(own, precision), pack(pool, precision), stored.index)
