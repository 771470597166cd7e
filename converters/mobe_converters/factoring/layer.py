"""One layer's experts, as problems to fit and as prices for the plan."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from mobe_converters.factoring.fit import Problem
from mobe_converters.factoring.metric import (
    Trace,
    first_order_costs,
    measure_metrics,
    uniform_metric,
)
from mobe_converters.geometry import PROJECTIONS, Geometry

_PRICING_TOKENS = 10_240  # for each expert, at most
_FITTED_SHARE = 0.6  # of those; the rest judge the fit


@dataclass(frozen=True)
class ExpertLayer:
    geometry: Geometry
    matrices: Mapping[str, torch.Tensor]  # gate, up and down, each [experts, out, in]
    trace: Trace | None  # None with no calibration text
    dtype: torch.dtype  # to compute in

    def problems(self, projections: Collection[str]) -> Iterator[tuple[str, Problem]]:
        if self.trace:
            metrics = measure_metrics(self.trace, self.matrices, projections, self.dtype)
        else:
            uniform = uniform_metric(self.geometry, self.matrices["gate"].device, self.dtype)
            metrics = dict.fromkeys(projections, uniform)
        for name in projections:
            stack = self.matrices[name]
            yield name, Problem(stack.mT if name == "down" else stack, metrics.pop(name))

    def _rough_errors(self, rank: int) -> dict[str, torch.Tensor]:
        return {name: problem.rough_error(rank) for name, problem in self.problems(PROJECTIONS)}

    def prices(self, rank: int) -> dict[str, float]:
        """The KL that a rough fit of each matrix adds, on tokens that the fit has not seen.

        The fit's own loss is a poorer guide: it understates the first and the last layers.
        """
        if not self.trace:
            # Plain weight errors compare between matrices only as shares of their size.
            return {
                name: _energy(error) / (_energy(self.matrices[name]) + 1e-30)
                for name, error in self._rough_errors(rank).items()
            }
        most = _PRICING_TOKENS * self.geometry.experts // self.geometry.top_k
        tokens = min(len(self.trace.hidden), most)
        fitted = int(_FITTED_SHARE * tokens)
        errors = replace(self, trace=self.trace.part(slice(fitted)))._rough_errors(rank)
        unseen = self.trace.part(slice(fitted, tokens))
        return first_order_costs(unseen, self.matrices, errors, self.dtype)


def _energy(stack: torch.Tensor) -> float:
    return sum(float(matrix.float().square().sum()) for matrix in stack)
