"""What integer weights can stand for. docs/formats.md defines it.

A weight is its group's scale times one of its width's levels. The columns are first rotated, 32
at a time, which leaves the weights close to Gaussian.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch.nn import functional

from mobe_converters.stacks import joined, runs
from mobe_runtime.contract import TILE

WIDTHS = (2, 3, 4, 5, 6, 8)
GROUP_SIZE = 256  # columns that share a scale
ZERO_POINT = 128
LARGEST_LEVEL = 127
_PIECE_ELEMENTS = 2**25


def padded(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    """With zeros, to whole tiles. `axis` counts from the end."""
    missing = -tensor.shape[axis] % TILE
    return functional.pad(tensor, (0, 0) * (-axis - 1) + (0, missing)) if missing else tensor


@cache
def rotation() -> torch.Tensor:
    """Hadamard's matrix, which is its own inverse."""
    signs = [[(-1) ** (row & column).bit_count() for column in range(TILE)] for row in range(TILE)]
    return torch.tensor(signs) / math.sqrt(TILE)


def rotated(matrix: torch.Tensor) -> torch.Tensor:
    return (matrix.reshape(-1, TILE) @ rotation().to(matrix.device)).view(matrix.shape)


@dataclass(frozen=True)
class Grid:
    levels: torch.Tensor  # rising whole numbers, in fp32
    spread: float  # the standard deviation of the Gaussian that they suit
    distortion: float  # the share of its variance that rounding adds


@cache
def grid(bits: int) -> Grid:
    """Below 8 bits, Lloyd and Max's levels: each is the mean of the values nearest to it."""
    quantiles = (torch.arange(2**16, dtype=torch.float64) + 0.5) / 2**16
    if bits == 8:
        levels, spread = torch.arange(256.0).double() - ZERO_POINT, LARGEST_LEVEL / 3
    else:
        normal = torch.distributions.Normal(0.0, 1.0)
        # The limit for many levels, which leaves the iteration little to do.
        means = 3**0.5 * torch.special.ndtri((torch.arange(2.0**bits).double() + 0.5) / 2**bits)
        for _ in range(200):
            edges = functional.pad((means[1:] + means[:-1]) / 2, (1, 1), value=10)
            edges[0] = -10
            means = -normal.log_prob(edges).exp().diff() / normal.cdf(edges).diff()
        spread = LARGEST_LEVEL / float(means[-1])
        levels = (means * spread).round()
    values = torch.special.ndtri(quantiles) * spread
    nearest = levels[torch.bucketize(values, (levels[1:] + levels[:-1]) / 2)]
    # 8-bit groups are scaled to their largest weight, so none is clipped.
    error = 1 / 12 if bits == 8 else float((values - nearest).square().mean())
    return Grid(levels.float(), spread, error / spread**2)


@dataclass(frozen=True)
class Rounded:
    """Matrices [..., rows, columns], padded to whole tiles."""

    codes: torch.Tensor  # uint8: positions among the levels
    scale: torch.Tensor  # [..., rows, groups], fp16
    bits: int

    def single(self) -> Rounded:
        """The one matrix of a stack."""
        return Rounded(self.codes[0], self.scale[0], self.bits)

    def to(self, device: torch.device) -> Rounded:
        return Rounded(self.codes.to(device), self.scale.to(device), self.bits)

    def times(self, gain: torch.Tensor) -> Rounded:
        """`gain` ends in an axis of the rows, without their padding, or in one of 1."""
        if gain.shape[-1] > 1:
            gain = functional.pad(gain, (0, self.scale.shape[-2] - gain.shape[-1]), value=1)
        scale = self.scale * gain.to(self.scale.device)[..., None]
        return Rounded(self.codes, scale.to(self.scale.dtype), self.bits)

    def values(self) -> torch.Tensor:
        """In fp32, and turned back."""
        table, columns = grid(self.bits).levels.to(self.codes.device), self.codes.shape[-1]
        codes, scales = self.codes.reshape(-1, columns), self.scale.flatten(0, -2)

        def piece(rows: slice) -> list[torch.Tensor]:
            scale = scales[rows].float().repeat_interleave(GROUP_SIZE, -1)[:, :columns]
            return [rotated(table[codes[rows].int()].mul_(scale))]

        return joined(runs(len(codes), _PIECE_ELEMENTS / columns), piece)[0].view(self.codes.shape)

    def part(self, chosen: slice) -> Rounded:
        """Along the first axis."""
        return Rounded(self.codes[chosen], self.scale[chosen], self.bits)
