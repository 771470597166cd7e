"""Rounds matrices so that the later weights make up for the errors of the earlier ones.

The loss is tr(G E C Eᵀ), as in the fit. Errors are fed forward from column to column through C,
and from one band of rows to the next through G.
"""

from dataclasses import dataclass
from functools import cache

import torch

from mobe_converters.factoring.solve import factorised
from mobe_converters.quantising.grid import (
    GROUP_SIZE,
    LARGEST_LEVEL,
    ZERO_POINT,
    Rounded,
    grid,
    padded,
    rotated,
)
from mobe_runtime.contract import TILE

_BANDS = 16
_DAMPING = 1e-3  # of the diagonal; covariances come damped, so this only guards the arithmetic
# Scales to try: 0 suits the group's variance, and 1 its largest weight.
_PEAK_SHARES = (-0.25, 0.0, 0.25, 0.5, 1.0)
_PIECE_ELEMENTS = {"cpu": 2**21, "cuda": 2**27}  # so that temporaries stay small


@dataclass(frozen=True)
class Weighting:
    """C and G for each of a stack of matrices. None is the identity, over its size."""

    inputs: torch.Tensor | None = None  # [matrices, columns, columns]
    outputs: torch.Tensor | None = None  # [matrices, rows, rows]


def _upper_root(covariance: torch.Tensor, rotate: bool) -> torch.Tensor:
    """R with R · Rᵀ the covariance, padded to whole tiles."""
    covariance = padded(padded(covariance.float(), -1), -2)
    if rotate:
        covariance = rotated(covariance)
        covariance = rotated(covariance.mT)
    flipped = covariance.flip(1, 2)
    del covariance
    diagonal = flipped.diagonal(dim1=1, dim2=2)
    diagonal += _DAMPING * (diagonal + diagonal.median(1, keepdim=True).values) + 1e-30
    return factorised(flipped, torch.linalg.cholesky_ex).flip(1, 2)


def _feedback(inputs: torch.Tensor) -> torch.Tensor:
    """[:, j, i] is how much of column i's error column j takes on."""
    root = _upper_root(inputs, rotate=True)
    return root.div_(root.diagonal(dim1=1, dim2=2)[:, None].clone()).mT.tril(-1).contiguous()


def _bands(rows: int) -> list[slice]:
    height = TILE * -(-rows // (TILE * _BANDS))
    return [slice(start, start + height) for start in range(0, rows, height)]


def loss_per_distortion(matrices: torch.Tensor, weighting: Weighting) -> torch.Tensor:
    """Each matrix's expected loss, over its width's `distortion`."""
    variances = torch.linalg.vector_norm(matrices, dim=2).float().square() / matrices.shape[2]
    if weighting.outputs is None:
        loss: torch.Tensor = variances.mean(1)
    else:
        root = _upper_root(weighting.outputs, rotate=False)
        left = [root[:, band, band].square().sum(2) for band in _bands(root.shape[1])]
        loss = (padded(variances, -1) * torch.cat(left, 1)).sum(1)
    if weighting.inputs is not None:
        loss *= _upper_root(weighting.inputs, rotate=True).diagonal(dim1=1, dim2=2).square().sum(1)
    return loss


class _Levels:
    """Finds the nearest level in a table, since every boundary is a multiple of a half."""

    def __init__(self, bits: int, device: torch.device) -> None:
        self.bits, self.spread = bits, grid(bits).spread
        levels = grid(bits).levels
        cells = (torch.arange(512) + 0.5) / 2 - ZERO_POINT
        codes = torch.bucketize(cells, (levels[1:] + levels[:-1]) / 2)
        self._codes, self._levels = codes.to(device, torch.uint8), levels[codes].to(device)
        self._middle = torch.tensor(2.0 * ZERO_POINT, device=device)

    def cells(self, values: torch.Tensor, inverse_scale: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(self._middle, values, inverse_scale, value=2).clamp_(0, 511).long()

    def levels(self, cells: torch.Tensor) -> torch.Tensor:
        return self._levels.take(cells)

    def codes(self, cells: torch.Tensor) -> torch.Tensor:
        return self._codes.take(cells)


@cache
def _levels(bits: int, device: torch.device) -> _Levels:
    return _Levels(bits, device)


def _stored(scale: torch.Tensor) -> torch.Tensor:
    """As fp16 holds it. Rounded up, so that nothing is clipped where fp16 is coarse."""
    half = scale.half()
    return torch.where(half < scale, half.nextafter(half.new_tensor(torch.inf)), half).float()


def _inverse(scale: torch.Tensor) -> torch.Tensor:
    return scale.clamp(min=1e-30).reciprocal_()


def _best_scale(group: torch.Tensor, levels: _Levels) -> torch.Tensor:
    """For [matrices, columns, rows]: [matrices, 1, rows]."""
    peak = group.abs().amax(1, keepdim=True) / LARGEST_LEVEL
    best = _stored(peak)
    if levels.bits == 8:
        return best
    typical = group.square().mean(1, keepdim=True).sqrt() / levels.spread
    least = torch.full_like(best, torch.inf)
    for share in _PEAK_SHARES:
        scale = _stored(typical * (peak * _inverse(typical)).clamp(min=0.1).pow(share))
        nearest = levels.levels(levels.cells(group, _inverse(scale)))
        error = torch.addcmul(group, nearest, scale, value=-1).square_().sum(1, keepdim=True)
        best, least = torch.where(error < least, scale, best), torch.minimum(error, least)
    return best


def _round_band(
    band: torch.Tensor, feedback: torch.Tensor | None, levels: _Levels
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Codes, scales and errors of [matrices, columns, rows]."""
    errors, codes, scales = band.clone(), torch.empty_like(band, dtype=torch.uint8), []
    for first in range(0, band.shape[1], GROUP_SIZE):
        columns = slice(first, first + GROUP_SIZE)
        group = band[:, columns]
        if feedback is not None:
            group = torch.baddbmm(group, feedback[:, columns, :first], errors[:, :first])
        scale = _best_scale(group, levels)
        inverse = _inverse(scale)
        scales.append(scale)
        if feedback is not None:
            _feed_forward(group, errors[:, columns], feedback[:, columns, columns], scale, levels)
        cells = levels.cells(group, inverse)
        codes[:, columns] = levels.codes(cells)
        if feedback is None:
            errors[:, columns].addcmul_(levels.levels(cells), scale, value=-1)
    return codes, torch.cat(scales, 1), errors


def _feed_forward(
    targets: torch.Tensor,
    errors: torch.Tensor,
    feedback: torch.Tensor,
    scale: torch.Tensor,
    levels: _Levels,
) -> None:
    """In place, within a group. `errors` come in as the weights."""
    inverse, scale = _inverse(scale[:, 0]), scale[:, 0]
    for first in range(0, targets.shape[1], TILE):
        tile = slice(first, first + TILE)
        target, error = targets[:, tile], errors[:, tile]
        target += feedback[:, tile, :first] @ errors[:, :first]
        # The diagonal and all above it are zero, so a column's update leaves earlier ones alone.
        shares = feedback[:, tile, tile, None].unbind(2)
        for wanted, missed, share in zip(target.unbind(1), error.unbind(1), shares, strict=True):
            missed.addcmul_(levels.levels(levels.cells(wanted, inverse)), scale, value=-1)
            target.addcmul_(share, missed[:, None])


def round_matrices(
    matrices: torch.Tensor, bits: int, weighting: Weighting | None = None
) -> Rounded:
    """[matrices, rows, columns]. At 8 bits the weighting would gain too little, and is ignored."""
    if weighting is None or bits == 8:
        weighting = Weighting()
    levels, matrices = _levels(bits, matrices.device), padded(padded(matrices, -1), -2)
    count, rows, columns = matrices.shape
    feedback = None if weighting.inputs is None else _feedback(weighting.inputs)
    if weighting.outputs is None:
        height = max(TILE, _PIECE_ELEMENTS[matrices.device.type] // (count * columns))
        bands, root = [slice(start, start + height) for start in range(0, rows, height)], None
    else:
        bands, root = _bands(rows), _upper_root(weighting.outputs, rotate=False)
        errors = matrices.new_empty(count, columns, rows, dtype=torch.float32)
    codes, scales = torch.empty_like(matrices, dtype=torch.uint8), []
    for band in bands:
        wanted = rotated(matrices[:, band].float()).mT.contiguous()
        correction = 0
        if root is not None:
            earlier = slice(band.start)
            shares = torch.linalg.solve_triangular(
                root[:, band, band], root[:, earlier, band], upper=True, left=False
            )
            correction = errors[:, :, earlier] @ shares
        band_codes, scale, missed = _round_band(wanted.add_(correction), feedback, levels)
        if root is not None:
            errors[:, :, band] = missed - correction
        codes[:, band] = band_codes.mT
        scales.append(scale.mT.half())
    return Rounded(codes.contiguous(), torch.cat(scales, 1), bits)
