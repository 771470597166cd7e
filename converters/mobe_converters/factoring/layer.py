"""One layer's experts with their trace, as problems to fit."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from mobe_converters.factoring.gating import SILU_GATING, Gating
from mobe_converters.factoring.metric import Metric, Trace, measure_metrics, uniform_metric
from mobe_converters.factoring.problem import Problem
from mobe_converters.geometry import PROJECTIONS, Geometry
from mobe_converters.stacks import Room, Stack


@dataclass(frozen=True)
class ExpertLayer:
    geometry: Geometry
    matrices: Mapping[str, Stack]  # gate, up and down, each [experts, out, in]
    trace: Trace | None  # None with no calibration text
    dtype: torch.dtype  # to compute in
    gating: Gating = SILU_GATING
    room: Room = field(default_factory=Room)

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        if self.trace:
            return measure_metrics(self.trace, self.matrices, self.dtype, self.gating, self.room)
        uniform = uniform_metric(self.geometry, self.room.device, self.dtype)
        return dict.fromkeys(PROJECTIONS, uniform)

    def problem(self, projection: str) -> Problem:
        stack = self.matrices[projection]
        matrices = stack.mT if projection == "down" else stack
        return Problem.of(matrices, self.metrics[projection], self.room)

    def on_tokens(self, tokens: slice) -> ExpertLayer:
        return replace(self, trace=self.trace and self.trace.part(tokens))
