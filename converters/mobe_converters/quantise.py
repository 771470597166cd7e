"""Rounds each layer's matrices to their planned widths."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from mobe_converters.calibration.statistics import Statistics
from mobe_converters.checkpoints.checkpoint import Tensors
from mobe_converters.checkpoints.linears import linears
from mobe_converters.checkpoints.names import matrix_name, matrix_place
from mobe_converters.checkpoints.rounded import (
    pool_name,
    read_pool,
    rounded_path,
    usage_name,
    write_rounded,
)
from mobe_converters.factoring.factors import Factors
from mobe_converters.factoring.layer import ExpertLayer
from mobe_converters.planning.planner import Plan
from mobe_converters.quantising.experts import (
    Weightings,
    pool_metric,
    restored_gate,
    round_coefficients,
    round_pool,
    round_whole,
    weighting,
)
from mobe_converters.quantising.grid import Rounded
from mobe_converters.quantising.rounding import Weighting, round_matrices
from mobe_converters.stacks import Stack


class Quantisation:
    def __init__(self, statistics: Statistics, plan: Plan, folder: Path) -> None:
        self._statistics, self._plan, self._folder = statistics, plan, folder
        self._source, self._device = statistics.source, statistics.calibration.device

    def has_layer(self, layer: int | None) -> bool:
        return rounded_path(self._folder, layer).exists()

    def _linears(self, layer: int | None) -> dict[str, Rounded]:
        result = {}
        for linear in linears(self._source, layer):
            metric = self._statistics.metric(linear)
            result[linear.name] = (
                round_matrices(
                    linear.weight(self._source).to(self._device)[None],
                    self._plan.choices[linear.name].widths.own,
                    metric and Weighting(metric.inputs, metric.outputs),
                )
                .single()
                .to(torch.device("cpu"))
            )
        return result

    def _exact(self, layer: int | None) -> Tensors:
        source = self._source
        rounded = {name for linear in linears(source, layer) for name in linear.tensors}
        return {name: source.tensor(name) for name in source.names(layer) if name not in rounded}

    def write_vocabulary(self) -> None:
        write_rounded(self._folder, None, self._linears(None), self._exact(None))

    def write_layer(
        self,
        layer: int,
        stored: Mapping[str, Stack | Factors],
        experts: Callable[[], ExpertLayer],
    ) -> None:
        """`stored` is the layer's experts by projection, if it has any."""
        result, exact = self._linears(layer), self._exact(layer)
        for projection, matrices in stored.items():
            name = matrix_name(layer, projection)
            bits, whole = self._plan.choices[name].widths.own, Weightings()
            if experts().trace and (bits < 8 or isinstance(matrices, Factors)):
                whole = weighting(experts().metrics[projection], projection)
            if isinstance(matrices, Factors):
                scale = experts().metrics[projection].scale
                whole = whole.placed(self._statistics.room)  # both factors' rounding reads it
                result |= self._factors(name, matrices.to(self._device), whole, scale)
                exact[usage_name(name)] = matrices.bases.usage
            else:
                rounded = round_whole(matrices, bits, whole, self._statistics.room)
                result[name] = restored_gate(rounded) if projection == "gate" else rounded
        write_rounded(self._folder, layer, result, exact)

    def _factors(
        self, name: str, factors: Factors, whole: Weightings, scale: torch.Tensor
    ) -> dict[str, Rounded]:
        """A shared pool is rounded once, with the first layer that uses it."""
        shape, result = self._plan.shapes[name], {}
        pool_first = self._source.geometry.pool_first(matrix_place(name)[1])
        if shape.owner(name) != name:
            pool = read_pool(self._folder, shape.owner(name)).to(self._device)
        else:
            metric = (
                (None, self._hidden_covariance(shape.shared_by))
                if shape.shared_by
                else pool_metric(factors, pool_first, whole, scale)
            )
            pool = round_pool(factors, pool_first, self._plan.pool_bits(name), *metric)
            result[pool_name(name)] = pool
        bits, room = self._plan.choices[name].widths.own, self._statistics.room
        return result | {name: round_coefficients(factors, pool_first, bits, whole, pool, room)}

    def _hidden_covariance(self, matrices: tuple[str, ...]) -> torch.Tensor | None:
        """The mean over their layers. Experts' neurons have nothing in common."""
        statistics = self._statistics
        if not statistics.calibration.tokens or not self._source.geometry.pool_along_hidden:
            return None
        total = torch.zeros((), device=self._device)
        for layer, projection in map(matrix_place, matrices):
            total = total + statistics.hidden_covariance(layer, projection)
        return total[None] / len(matrices)
