"""The layers that use one pool, seen in one whitened space."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from mobe_converters.factoring.factors import Bases
from mobe_converters.factoring.problem import Problem
from mobe_converters.factoring.solve import moment_of


class Joint:
    """Each layer is a function that gives its problem, so that only one need be in memory."""

    def __init__(self, layers: Sequence[Callable[[], Problem]]) -> None:
        self.layers = layers
        first = layers[0]()
        self.experts, _, self.long = first.exact.shape
        self.dtype, self.device = first.dtype, first.device
        self._along_hidden = first.along_hidden
        self._colour, self._whiten = first.colour, first.whiten
        scales = torch.stack([layer().scale.mean() for layer in layers])
        self.weights: list[float] = (scales / scales.mean()).tolist()
        if len(layers) > 1 and self._along_hidden:
            covariance = sum(torch.matrix_power(layer().colour, 2) for layer in layers)
            values, axes = torch.linalg.eigh(covariance / len(layers))
            roots = values.clamp(min=1e-12).sqrt()
            self._colour, self._whiten = (axes * roots) @ axes.mT, (axes / roots) @ axes.mT

    @classmethod
    def of(cls, *problems: Problem) -> Joint:
        """Of problems that are in memory."""
        return cls([partial(problems.__getitem__, i) for i in range(len(problems))])

    def whitened(self, stored: torch.Tensor) -> torch.Tensor:
        return stored @ self._colour if self._along_hidden else stored

    def stored(self, whitened: torch.Tensor) -> torch.Tensor:
        return whitened @ self._whiten if self._along_hidden else whitened

    def targets(self) -> Iterator[torch.Tensor]:
        """Every expert's weighted matrix in turn, [short, long]."""
        for layer, weight in zip(self.layers, self.weights, strict=True):
            problem = layer()
            if len(self.layers) == 1 or not self._along_hidden:
                yield from (matrix * weight**0.5 for matrix in problem.weighted)
            else:
                change = (problem.whiten @ self._colour * weight**0.5).to(self.dtype)
                yield from (matrix @ change for matrix in problem.weighted)

    def moment(self) -> torch.Tensor:
        if len(self.layers) == 1:
            return self.layers[0]().moment()
        return self.moments([0] * (self.experts * len(self.layers)), 1)[0]

    def moments(self, labels: Sequence[int], count: int) -> torch.Tensor:
        """Of the rows of the experts with each label."""
        result = torch.zeros(count, self.long, self.long, device=self.device)
        for label, target in zip(labels, self.targets(), strict=True):
            result[label] += moment_of(target)
        return result


@dataclass(frozen=True)
class Fitted:
    """Bases for each of a joint's layers."""

    joint: Joint
    bases: Sequence[Bases]

    @cached_property
    def loss(self) -> float:
        """It solves every layer, so it waits until it is wanted."""
        pairs = zip(self.joint.layers, self.bases, strict=True)
        return sum(layer().complete(each).loss for layer, each in pairs)

    def or_better(self, other: Fitted) -> Fitted:
        return other if other.loss < self.loss else self
