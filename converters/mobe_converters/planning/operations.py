"""The arithmetic of a conversion, counted from its sizes, and a device's time for it."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import torch

from mobe_converters.checkpoints.architecture import Architecture
from mobe_converters.checkpoints.linears import linears
from mobe_converters.checkpoints.names import matrix_name
from mobe_converters.devices import fast_dtype
from mobe_converters.factoring.covariances import are_few
from mobe_converters.factoring.factors import FactorShape
from mobe_converters.geometry import PROJECTIONS, Geometry
from mobe_converters.planning.prices import rough_tokens

_PROBE_SIDES = {"cpu": 1024, "cuda": 8192}
_PACE = 0.6  # of a plain product's. On a CPU, large layers reached 0.8, and small ones half that.
_READ_BYTES_A_SECOND = 1e9


@dataclass(frozen=True)
class Operations:
    """Multiplications and additions in matrix products."""

    fast: float = 0.0  # in bf16, where the hardware multiplies it
    exact: float = 0.0  # in fp32

    def __add__(self, other: Operations) -> Operations:
        return Operations(self.fast + other.fast, self.exact + other.exact)

    def __mul__(self, times: float) -> Operations:
        return Operations(self.fast * times, self.exact * times)

    def seconds(self, device: torch.device, read_bytes: int) -> float:
        fast, exact = (_speed(device, dtype) for dtype in (fast_dtype(device), torch.float32))
        return (self.fast / fast + self.exact / exact) / _PACE + read_bytes / _READ_BYTES_A_SECOND


@cache
def _speed(device: torch.device, dtype: torch.dtype) -> float:
    side, least = _PROBE_SIDES[device.type], math.inf
    matrix = torch.ones(side, side, device=device, dtype=dtype)
    for _ in range(4):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])  # waits for a GPU
        least = min(least, time.perf_counter() - started)
    return 2 * side**3 / least


def forward_pass(model: Architecture, tokens: int) -> Operations:
    geometry = model.geometry
    idle = len(PROJECTIONS) * geometry.parameters * (1 - geometry.top_k / geometry.experts)
    return Operations(2 * tokens * (model.original_parameters - idle * len(model.moe_layers)))


def gathering(model: Architecture, tokens: int) -> Operations:
    shapes = [each.shape(model) for layer in model.layers for each in linears(model, layer)]
    covariances = Operations(exact=sum(2 * tokens * columns**2 for _, columns in shapes))
    return forward_pass(model, tokens) * 3 + covariances


class _Layer:
    """One layer's experts, calibrated on so many tokens."""

    def __init__(self, geometry: Geometry, tokens: int) -> None:
        self._geometry, self._tokens = geometry, tokens
        self._each = tokens * geometry.top_k / geometry.experts
        self._few = are_few(self._each, geometry.hidden)
        # What a row's product with the long side's covariance costs, for each of its elements.
        self._metric = (
            4 * self._each if self._few and geometry.pool_along_hidden else 2 * geometry.long
        )

    def metrics(self) -> Operations:
        experts, _, hidden, width = vars(self._geometry).values()
        own = self._each * (6 * hidden * width + 6 * width**2 + 4 * hidden**2 * (not self._few))
        sides = 4 * self._tokens * hidden**2
        return Operations(experts * own + sides, sides + 8 * hidden**3) * bool(self._tokens)

    def problem(self) -> Operations:
        geometry = self._geometry
        fast = 2 * geometry.short + self._metric + 2 * geometry.long
        return Operations(fast, 2 * geometry.hidden) * geometry.parameters

    def _solve(self, rank: int) -> float:
        short, long = self._geometry.short, self._geometry.long
        each = rank * (long * (self._metric + 2 * short + 2 * rank) + 4 * short * rank)
        return self._geometry.experts * each

    def rough(self, rank: int) -> Operations:
        geometry = self._geometry
        rest = geometry.parameters * (2 * rank + 4 * geometry.long)
        return self.problem() + Operations(self._solve(rank) + rest, geometry.experts * rank**3)

    def fit(self, shape: FactorShape, steps: int) -> Operations:
        geometry, rank = self._geometry, shape.rank
        pool, inverses = shape.pool_blocks * shape.block, geometry.experts * rank**3
        evening = 3 * pool * (pool / shape.bases) * (4 * geometry.long + 2 * pool / shape.bases)
        step = Operations(self._solve(rank) + 4 * geometry.parameters * rank + evening, inverses)
        restoring = geometry.parameters * (self._metric + 2 * geometry.short + 4 * rank)
        whitening = 4 * pool * geometry.hidden**2
        last = Operations(
            geometry.parameters * (self._metric + 2 * geometry.short),
            self._solve(rank) + restoring + whitening,
        )
        return self.problem() + step * steps + last

    def rounding(self, shape: FactorShape | None) -> Operations:
        geometry = self._geometry
        colouring = geometry.hidden**2 * (2 * self._each if self._few else 4 * geometry.hidden)
        each = colouring + geometry.short * geometry.long * (geometry.short + geometry.long)
        if shape:
            rank, long = shape.rank, geometry.long
            each = 2 * colouring + 2 * rank * long * (long + 2 * rank)
        return Operations(exact=geometry.experts * each)


def planning(model: Architecture, tokens: int, rank: int | None) -> Operations:
    layer = _Layer(model.geometry, rough_tokens(model.geometry, tokens))
    rough = layer.rough(rank) * len(PROJECTIONS) if rank else Operations()
    return (layer.metrics() + rough) * len(model.moe_layers)


def fitting(
    model: Architecture, tokens: int, shapes: Mapping[str, FactorShape], steps: int, rounds: bool
) -> Operations:
    """With no `steps`, the shapes are fitted already."""
    layer = _Layer(model.geometry, tokens)
    total = layer.metrics() * len(model.moe_layers)
    for number in model.moe_layers:
        for shape in (shapes.get(matrix_name(number, name)) for name in PROJECTIONS):
            total += layer.fit(shape, steps) if shape and steps else Operations()
            total += layer.rounding(shape) * rounds
    return total
