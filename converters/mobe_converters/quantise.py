"""Rounds each layer's matrices to their planned widths."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from mobe_converters.calibration.statistics import Statistics
from mobe_converters.checkpoints.linears import linears
from mobe_converters.checkpoints.mobe import matrix_name
from mobe_converters.checkpoints.rounded import pool_name, rounded_path, write_rounded
from mobe_converters.factoring.factors import Factors
from mobe_converters.factoring.layer import ExpertLayer
from mobe_converters.planning.allocation import Choice
from mobe_converters.quantising.experts import round_factors, weighting
from mobe_converters.quantising.grid import Rounded
from mobe_converters.quantising.rounding import Weighting, round_matrices


class Quantisation:
    def __init__(self, statistics: Statistics, choices: Mapping[str, Choice], folder: Path) -> None:
        self._statistics, self._choices, self._folder = statistics, choices, folder
        self._source, self._device = statistics.source, statistics.calibration.device

    def has_layer(self, layer: int | None) -> bool:
        return rounded_path(self._folder, layer).exists()

    def _linears(self, layer: int | None) -> dict[str, Rounded]:
        result = {}
        for linear in linears(self._source, layer):
            metric = self._statistics.metric(linear)
            result[linear.name] = round_matrices(
                linear.weight(self._source).to(self._device)[None],
                self._choices[linear.name].widths.own,
                metric and Weighting(metric.inputs, metric.outputs),
            ).single()
        return result

    def write_vocabulary(self) -> None:
        write_rounded(self._folder, None, self._linears(None))

    def write_layer(
        self,
        layer: int,
        stored: Mapping[str, torch.Tensor | Factors],
        experts: Callable[[], ExpertLayer],
    ) -> None:
        """`stored` is the layer's experts by projection, if it has any."""
        result = self._linears(layer)
        for projection, matrices in stored.items():
            name = matrix_name(layer, projection)
            widths, whole = self._choices[name].widths, Weighting()
            if experts().trace and (widths.own < 8 or isinstance(matrices, Factors)):
                whole = weighting(experts().metrics[projection], projection)
            if isinstance(matrices, Factors):
                pool_first = self._source.geometry.pool_first(projection)
                scale = experts().metrics[projection].scale
                result[name], result[pool_name(name)] = round_factors(
                    matrices.to(self._device), pool_first, widths, whole, scale
                )
            else:
                result[name] = round_matrices(matrices.to(self._device), widths.own, whole)
        write_rounded(self._folder, layer, result)
