"""How much each direction of an error in an expert's matrix changes the model's output.

An error E, [width, hidden], costs scale · tr(N E H Eᵀ) nats of KL a token. H is a covariance
over the hidden axis and N one over the expert's neurons: of inputs on the side where the
matrix reads, and of gradients on the side where it writes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from mobe_converters.factoring.covariances import FewTokens, Tokens, are_few
from mobe_converters.factoring.gating import SILU_GATING, Gating
from mobe_converters.factoring.solve import moment_of
from mobe_converters.geometry import PROJECTIONS, Geometry
from mobe_converters.stacks import Room, Stack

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

    def part(self, tokens: slice) -> Trace:
        return Trace(*(field[tokens] for field in self))


@dataclass(frozen=True)
class Metric:
    """H is colour · hidden · colour. Whitened so, it is well conditioned, and bf16 can hold it."""

    colour: torch.Tensor  # [hidden, hidden], symmetric
    whiten: torch.Tensor  # its inverse
    hidden: Stack  # [experts, hidden, hidden]
    neuron: Stack  # [experts, width, width]
    scale: torch.Tensor  # [experts]
    restoring: float  # how much of a fit's shrinkage to give back
    dtype: torch.dtype  # of `hidden` and `neuron`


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
        dtype=dtype,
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


def _scales(energy: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """For vectors of these energies, so that each has its share of their covariance."""
    return (shares / (energy + _TINY)).sqrt()


def _trust(tokens: int, size: int) -> float:
    """How far to believe a covariance of so few tokens. At none, it is all fallback."""
    return tokens / (tokens + size / 8)


def _layer_covariance(vectors: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
    """Of all the tokens, damped."""
    size = vectors.shape[1]
    result = torch.zeros(size, size, device=vectors.device)
    for piece, shares in zip(vectors.split(4096), _shares(importance).split(4096), strict=True):
        result += moment_of(piece.float() * _scales(_energy(piece), shares)[:, None])
    diagonal = result.diagonal()
    diagonal += _HIDDEN_DAMPING * diagonal.median().clamp(min=1e-3 / size)
    return result


class _HiddenSide:
    """Inputs or output gradients of a block, whitened by their covariance over the layer."""

    def __init__(self, vectors: torch.Tensor, importance: torch.Tensor, dtype: torch.dtype) -> None:
        values, axes = torch.linalg.eigh(_layer_covariance(vectors, importance))
        roots = values.clamp(min=1e-4 / len(values)).sqrt()
        self.colour = (axes * roots) @ axes.mT
        self.whiten = (axes / roots) @ axes.mT
        self.energy, self._vectors = _energy(vectors), vectors
        self._whitened = torch.mm(vectors.to(dtype), self.whiten.to(dtype))
        self._experts: list[Tokens] = []

    def add_expert(self, tokens: torch.Tensor, importance: torch.Tensor) -> None:
        own = _OWN_HIDDEN_SHARE * _trust(len(tokens), len(self.colour))
        scales = _scales(self.energy[tokens], own * _shares(importance))
        self._experts.append(Tokens(tokens, scales, 1 - own))

    def covariances(self, room: Room) -> Stack:
        few = FewTokens(self._vectors, self._whitened, self._experts)
        if are_few(sum(len(each.positions) for each in self._experts) / len(few), few.shape[1]):
            return few
        whole = room.empty(few.shape, self._whitened.dtype)
        for expert, covariance in enumerate(few):
            whole[expert] = covariance
        return whole


def _neuron_covariance(
    vectors: torch.Tensor, energy: torch.Tensor, importance: torch.Tensor
) -> torch.Tensor:
    size = vectors.shape[1]
    trust = _trust(len(vectors), size)
    scaled = vectors * _scales(energy, trust * _shares(importance)).to(vectors.dtype)[:, None]
    result = moment_of(scaled)
    diagonal = result.diagonal() + (1 - trust) / size
    result *= _NEURON_CORRELATION
    result.diagonal().copy_(diagonal + _NEURON_DAMPING * diagonal.median().clamp(min=1e-3 / size))
    return result


def _routed(
    trace: Trace, matrices: Mapping[str, Stack], dtype: torch.dtype, gating: Gating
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
    matrices: Mapping[str, Stack],
    errors: Mapping[str, Stack],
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
    return _layer_covariance(vectors, _overall_importance(trace))


def measure_metrics(
    trace: Trace, matrices: Mapping[str, Stack], dtype: torch.dtype, gating: Gating, room: Room
) -> dict[str, Metric]:
    """`matrices` are gate, up and down, each [experts, out, in]."""
    experts, width, _ = matrices["gate"].shape
    overall = _overall_importance(trace)
    # Gate and up read the same vectors, so they share one hidden covariance.
    sides = [
        (_HiddenSide(vectors, overall, dtype), names)
        for vectors, names in ((trace.hidden, ("gate", "up")), (trace.gradient, ("down",)))
    ]
    neuron = {name: room.empty((experts, width, width), dtype) for name in matrices}
    scale = {name: overall.new_empty(experts) for name in matrices}
    for expert, (tokens, weights, vectors) in enumerate(_routed(trace, matrices, dtype, gating)):
        routing = weights.square()
        for side, names in sides:
            energy = {name: _energy(vectors[name]) for name in names}
            importance = {name: routing * side.energy[tokens] * energy[name] for name in names}
            side.add_expert(tokens, torch.stack([*importance.values()]).sum(0))
            for name in names:
                neuron[name][expert] = _neuron_covariance(
                    vectors[name], energy[name], importance[name]
                )
                scale[name][expert] = _capped(importance[name], _SCALE_CAP).sum()
    groups = [(side, names, side.covariances(room)) for side, names in sides]
    return {
        name: Metric(
            side.colour,
            side.whiten,
            hidden,
            neuron[name],
            scale[name].clamp(min=_SCALE_FLOOR * scale[name].mean() + _TINY)
            / (2 * len(trace.hidden)),
            _RESTORING[name],
            dtype,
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
    covariance = _layer_covariance(inputs, importance)[None]
    scale = _capped(importance, _SCALE_CAP).mean()[None] / 2
    if gradients is None or energy is None or gradients.shape[1] > LARGEST_COVARIANCE:
        return LinearMetric(covariance, scale)
    outputs = _neuron_covariance(gradients.to(dtype), energy, importance)
    return LinearMetric(covariance, scale, outputs[None])
