"""How much each direction of an error in an expert's matrix changes the model's output.

An error E, [width, hidden], costs scale · tr(N E H Eᵀ) nats of KL a token. H is a covariance
over the hidden axis and N one over the expert's neurons: of inputs on the side where the
matrix reads, and of gradients on the side where it writes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch

from mobe_converters.factoring.gating import SILU_GATING, Gating
from mobe_converters.geometry import PROJECTIONS, Geometry

LARGEST_COVARIANCE = 6144  # a side longer than this, such as a vocabulary, goes without one
_TEMPERING = 0.5  # keeps a few tokens from dominating a covariance
_TOKEN_CAP = 0.99
_SCALE_CAP = 0.999
_SCALE_FLOOR = 0.02  # of the layer's mean, so that an expert which saw no text is still fitted
_OWN_HIDDEN_SHARE = 0.7  # the rest is the layer's
_HIDDEN_DAMPING = 0.5
_NEURON_CORRELATION = 0.6
_NEURON_DAMPING = 0.1
# A gate's neurons fire in the tail of their input, which shrinks more than the average does.
_RESTORING = {"gate": 1.5, "up": 0.85, "down": 0.75}
_TINY = 1e-30


class Trace(NamedTuple):
    """What one MoE block saw of the calibration text."""

    hidden: torch.Tensor  # [tokens, hidden]
    experts: torch.Tensor  # [tokens, top k]
    weights: torch.Tensor  # [tokens, top k]
    gradient: torch.Tensor  # [tokens, hidden], at the block's output
    effect: torch.Tensor  # [tokens], that gradient times the output

    def part(self, tokens: slice) -> "Trace":
        return Trace(*(field[tokens] for field in self))


@dataclass(frozen=True)
class Metric:
    """H is colour · hidden · colour. Whitened so, it is well conditioned, and bf16 can hold it."""

    colour: torch.Tensor  # [hidden, hidden], symmetric
    whiten: torch.Tensor  # its inverse
    hidden: torch.Tensor  # [experts, hidden, hidden]
    neuron: torch.Tensor  # [experts, width, width]
    scale: torch.Tensor  # [experts]
    restoring: float  # how much of a fit's shrinkage to give back

    def of_experts(self, experts: slice) -> "Metric":
        hidden, neuron, scale = (each[experts] for each in (self.hidden, self.neuron, self.scale))
        return replace(self, hidden=hidden, neuron=neuron, scale=scale)

    def coloured_hidden(self) -> torch.Tensor:
        return self.colour @ self.hidden.float() @ self.colour


def uniform_metric(geometry: Geometry, device: torch.device, dtype: torch.dtype) -> Metric:
    """With no calibration text, the plain squared error of the weights."""
    identity = torch.eye(geometry.hidden, device=device)
    neuron = torch.eye(geometry.width, device=device, dtype=dtype)
    return Metric(
        colour=identity,
        whiten=identity.clone(),
        hidden=identity.to(dtype).expand(geometry.experts, -1, -1),
        neuron=neuron.expand(geometry.experts, -1, -1),
        scale=torch.ones(geometry.experts, device=device),
        restoring=0.0,
    )


def _energy(vectors: torch.Tensor) -> torch.Tensor:
    energy: torch.Tensor = torch.linalg.vector_norm(vectors, dim=1).float().square()
    return energy


def _capped(values: torch.Tensor, quantile: float) -> torch.Tensor:
    if not len(values):
        return values
    return values.clamp(max=values.kthvalue(1 + int(quantile * (len(values) - 1))).values)


def _shares(importance: torch.Tensor) -> torch.Tensor:
    tempered = _capped(importance, _TOKEN_CAP).pow(_TEMPERING)
    return tempered / (tempered.sum() + _TINY)


def _covariance(vectors: torch.Tensor, energy: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """Of the vectors divided by the roots of their energies."""
    scaled = vectors * (shares / (energy + _TINY)).sqrt().to(vectors.dtype)[:, None]
    return (scaled.mT @ scaled).float()


def _trust(tokens: int, size: int) -> float:
    """How far to believe a covariance of so few tokens. At none, it is all fallback."""
    return tokens / (tokens + size / 8)


class _HiddenSide:
    """Inputs or output gradients of a block, whitened by their covariance over the layer."""

    def __init__(self, vectors: torch.Tensor, importance: torch.Tensor, dtype: torch.dtype) -> None:
        self.energy = _energy(vectors)
        pieces = zip(
            *(x.split(4096) for x in (vectors, self.energy, _shares(importance))), strict=True
        )
        size = vectors.shape[1]
        layer = torch.zeros(size, size, device=vectors.device)
        for piece, energy, shares in pieces:
            layer += _covariance(piece.float(), energy, shares)
        damping = _HIDDEN_DAMPING * layer.diagonal().median().clamp(min=1e-3 / size)
        values, axes = torch.linalg.eigh(layer)
        roots = (values.clamp(min=0) + damping).sqrt()
        self.colour = (axes * roots) @ axes.mT
        self.whiten = (axes / roots) @ axes.mT
        self._vectors, self._dtype = vectors, dtype

    @cached_property
    def _whitened(self) -> torch.Tensor:
        return torch.mm(self._vectors.to(self._dtype), self.whiten.to(self._dtype))

    def covariance(self, tokens: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
        own = _OWN_HIDDEN_SHARE * _trust(len(tokens), len(self.colour))
        result = _covariance(
            self._whitened.index_select(0, tokens), self.energy[tokens], own * _shares(importance)
        )
        result.diagonal().add_(1 - own)
        return result


def _neuron_covariance(
    vectors: torch.Tensor, energy: torch.Tensor, importance: torch.Tensor
) -> torch.Tensor:
    size = vectors.shape[1]
    trust = _trust(len(vectors), size)
    result = _covariance(vectors, energy, trust * _shares(importance))
    diagonal = result.diagonal() + (1 - trust) / size
    result *= _NEURON_CORRELATION
    result.diagonal().copy_(diagonal + _NEURON_DAMPING * diagonal.median().clamp(min=1e-3 / size))
    return result


def _routed(
    trace: Trace, matrices: Mapping[str, torch.Tensor], dtype: torch.dtype, gating: Gating
) -> Iterator[tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]]:
    """For each expert: its tokens, their routing weights, and their `Gating.vectors`."""
    for expert in range(len(matrices["gate"])):
        tokens, slots = torch.where(trace.experts == expert)
        hidden = trace.hidden.index_select(0, tokens).to(dtype)
        gradient = trace.gradient.index_select(0, tokens).to(dtype)
        gate, up, down = (matrices[name][expert].to(dtype) for name in PROJECTIONS)
        vectors = gating.vectors(expert, hidden @ gate.mT, hidden @ up.mT, gradient @ down)
        yield tokens, trace.weights[tokens, slots], vectors


def first_order_costs(
    trace: Trace,
    matrices: Mapping[str, torch.Tensor],
    errors: Mapping[str, torch.Tensor],
    dtype: torch.dtype,
    gating: Gating = SILU_GATING,
) -> dict[str, float]:
    """The KL that each error, [experts, width, hidden], adds on these very tokens."""
    effects = {name: trace.weights.new_zeros(len(trace.hidden)) for name in errors}
    for expert, (tokens, routing, vectors) in enumerate(_routed(trace, matrices, dtype, gating)):
        for name, error in errors.items():
            side = trace.gradient if name == "down" else trace.hidden
            change = side[tokens].to(dtype) @ error[expert].to(dtype).mT
            effects[name][tokens] += routing * (change.float() * vectors[name]).sum(1)
    return {name: effect_cost(effect) for name, effect in effects.items()}


def effect_cost(effects: torch.Tensor) -> float:
    """KL a token, from each token's change times its gradient."""
    return float(_capped(effects.square(), _SCALE_CAP).mean() / 2)


def _overall_importance(trace: Trace) -> torch.Tensor:
    return _energy(trace.hidden) * _energy(trace.gradient)


def hidden_covariance(trace: Trace, projection: str) -> torch.Tensor:
    """H for the layer as a whole, which costs far less than one for each expert."""
    vectors = trace.gradient if projection == "down" else trace.hidden
    colour = _HiddenSide(vectors, _overall_importance(trace), torch.float32).colour
    return torch.mm(colour, colour)


def measure_metrics(
    trace: Trace,
    matrices: Mapping[str, torch.Tensor],
    dtype: torch.dtype,
    gating: Gating = SILU_GATING,
) -> dict[str, Metric]:
    """`matrices` are gate, up and down, each [experts, out, in]."""
    experts, width, size = matrices["gate"].shape
    empty = partial(trace.hidden.new_empty, dtype=dtype)
    overall = _overall_importance(trace)
    # Gate and up read the same vectors, so they share one hidden covariance.
    groups = [
        (_HiddenSide(vectors, overall, dtype), names, empty((experts, size, size)))
        for vectors, names in ((trace.hidden, ("gate", "up")), (trace.gradient, ("down",)))
    ]
    neuron = {name: empty((experts, width, width)) for name in matrices}
    scale = {name: overall.new_empty(experts) for name in matrices}
    for expert, (tokens, weights, vectors) in enumerate(_routed(trace, matrices, dtype, gating)):
        routing = weights.square()
        for side, names, hidden in groups:
            energy = {name: _energy(vectors[name]) for name in names}
            importance = {name: routing * side.energy[tokens] * energy[name] for name in names}
            hidden[expert] = side.covariance(tokens, torch.stack([*importance.values()]).sum(0))
            for name in names:
                neuron[name][expert] = _neuron_covariance(
                    vectors[name], energy[name], importance[name]
                )
                scale[name][expert] = _capped(importance[name], _SCALE_CAP).sum()
    return {
        name: Metric(
            side.colour,
            side.whiten,
            hidden,
            neuron[name],
            scale[name].clamp(min=_SCALE_FLOOR * scale[name].mean() + _TINY)
            / (2 * len(trace.hidden)),
            _RESTORING[name],
        )
        for side, names, hidden in groups
        for name in names
    }


class LinearMetric(NamedTuple):
    """The same for a matrix that every token meets, as a stack of one."""

    inputs: torch.Tensor
    scale: torch.Tensor
    outputs: torch.Tensor | None = None


def measure_linear_metric(
    inputs: torch.Tensor, gradients: torch.Tensor | None, dtype: torch.dtype
) -> LinearMetric:
    """With no `gradients`, each input is already scaled by the size of its own."""
    energy = None if gradients is None else _energy(gradients)
    importance = _energy(inputs) * (1 if energy is None else energy)
    colour = _HiddenSide(inputs, importance, dtype).colour
    scale = _capped(importance, _SCALE_CAP).mean()[None] / 2
    if gradients is None or energy is None or gradients.shape[1] > LARGEST_COVARIANCE:
        return LinearMetric((colour @ colour)[None], scale)
    outputs = _neuron_covariance(gradients.to(dtype), energy, importance)
    return LinearMetric((colour @ colour)[None], scale, outputs[None])
