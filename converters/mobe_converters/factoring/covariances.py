"""Each expert's covariance over the hidden axis, held whole or as the tokens that make it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from mobe_converters.factoring.solve import moment_of
from mobe_converters.stacks import Lazy, Stack, mapped


class Tokens(NamedTuple):
    """Stands for floor · I + Vᵀ V, where V is some of the layer's vectors, scaled."""

    positions: torch.Tensor
    scales: torch.Tensor
    floor: float

    def vectors(self, layer: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return layer.index_select(0, self.positions).to(dtype) * self.scales.to(dtype)[:, None]

    def covariance(self, layer: torch.Tensor) -> torch.Tensor:
        result = moment_of(self.vectors(layer, layer.dtype))
        result.diagonal().add_(self.floor)
        return result


def are_few(tokens: float, size: int) -> bool:
    """Whether a product through so many tokens costs less than one with their covariance."""
    return 2 * tokens < size


class FewTokens(Lazy):
    """A layer of DeepSeek-V3 would have 52 GB of covariances, and has 3 GB of vectors."""

    def __init__(
        self, raw: torch.Tensor, whitened: torch.Tensor, experts: Sequence[Tokens]
    ) -> None:
        self.raw, self.whitened, self.experts = raw, whitened, experts
        super().__init__(
            (len(experts), raw.shape[1], raw.shape[1]),
            lambda chosen: torch.stack(
                [each.covariance(whitened).to(whitened.dtype) for each in experts[chosen]]
            ),
        )


def times(rows: torch.Tensor, covariances: Stack, group: slice) -> torch.Tensor:
    """Each of these experts' rows times its covariance, in the type of `rows`."""
    if not isinstance(covariances, FewTokens):
        return rows @ covariances[group].to(rows.dtype)
    products = []
    for own, tokens in zip(rows, covariances.experts[group], strict=True):
        vectors = tokens.vectors(covariances.whitened, rows.dtype)
        products.append(torch.addmm(own, own @ vectors.mT, vectors, beta=tokens.floor))
    return torch.stack(products)


def coloured(covariances: Stack, colour: torch.Tensor) -> Lazy:
    """colour · each · colour, in fp32."""
    if not isinstance(covariances, FewTokens):
        return mapped(covariances, lambda whitened: colour @ whitened.float() @ colour)
    common = colour @ colour

    def make(chosen: slice) -> torch.Tensor:
        experts = covariances.experts[chosen]
        result = common.new_empty(len(experts), *common.shape)
        for matrix, tokens in zip(result, experts, strict=True):
            vectors = tokens.vectors(covariances.raw, torch.float32)
            torch.addmm(common, vectors.mT, vectors, beta=tokens.floor, out=matrix)
        return result

    return Lazy(covariances.shape, make)
