"""Least squares for stacks of matrices."""

from collections.abc import Callable

import torch

from mobe_converters.devices import multiplies_slowly

# Stands for rounding noise. Without it A and B partly cancel, and rounding either costs double.
RIDGE = 0.002
_LEAF = 64
_STRIP = 256


def moment_of(vectors: torch.Tensor) -> torch.Tensor:
    """Vᵀ V, in fp32. Where products are slow, half of it is mirrored rather than computed."""
    count, size = vectors.shape
    if not multiplies_slowly(vectors) or count < 2 * _STRIP:
        return (vectors.mT @ vectors).float()
    result = vectors.new_empty(size, size)
    for first in range(0, size, _STRIP):
        strip, rest = slice(first, first + _STRIP), slice(first + _STRIP, size)
        torch.mm(vectors[:, strip].mT, vectors[:, first:], out=result[strip, first:])
        result[rest, strip] = result[strip, rest].mT
    return result


def factorised(
    gram: torch.Tensor, method: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
) -> torch.Tensor:
    """Raises diagonals, in place, until `method` fails on none: bf16 can leave one indefinite."""
    for _ in range(32):
        factor, failures = method(gram)
        if not failures.any():
            break
        gram.diagonal(dim1=1, dim2=2)[failures > 0] *= 1.02
    return factor


def _inverse_factor(gram: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    inverse = torch.zeros_like(gram)
    return inverse, _invert_factor(gram, inverse)


def ridge_solve(products: torch.Tensor, gram: torch.Tensor) -> torch.Tensor:
    """products · gram⁻¹, with gram's diagonal raised by the ridge; in the type of `products`."""
    gram = gram.to(torch.float32, copy=True)
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal.mul_(1 + RIDGE).add_(1e-9 * diagonal.mean(1, keepdim=True) + 1e-30)
    inverse = factorised(gram, _inverse_factor).to(products.dtype)
    return products @ inverse.mT @ inverse


def _invert_factor(gram: torch.Tensor, inverse: torch.Tensor) -> torch.Tensor:
    """Writes the inverse of the Cholesky factor, and gives each matrix's count of failures.

    By halves, so that nearly all of it is matrix products: LAPACK's solve is three times slower.
    """
    size = gram.shape[-1]
    failures: torch.Tensor
    if size <= _LEAF:
        factor, failures = torch.linalg.cholesky_ex(gram)
        identity = torch.eye(size, device=gram.device)
        inverse.copy_(torch.linalg.solve_triangular(factor, identity, upper=False))
        return failures
    top, rest = slice(size // 2), slice(size // 2, size)
    failures = _invert_factor(gram[:, top, top], inverse[:, top, top])
    below = gram[:, rest, top] @ inverse[:, top, top].mT
    remainder = torch.baddbmm(gram[:, rest, rest], below, below.mT, alpha=-1)
    failures = failures + _invert_factor(remainder, inverse[:, rest, rest])
    inverse[:, rest, top] = (inverse[:, rest, rest] @ below @ inverse[:, top, top]).neg_()
    return failures
