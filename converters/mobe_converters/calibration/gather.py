"""Runs the calibration text forward and backward, and keeps what each matrix needs of it."""

from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors.torch import load_file

from mobe_converters.checkpoints.architecture import Architecture
from mobe_converters.checkpoints.linears import Linear, linears
from mobe_converters.checkpoints.names import EMBEDDING, OUTPUT_HEAD
from mobe_converters.factoring.metric import (
    LARGEST_COVARIANCE,
    LinearMetric,
    Trace,
    measure_linear_metric,
)
from mobe_converters.files import write_tensors
from mobe_converters.layerwise import LayerwiseModel, sample
from mobe_converters.progress import Progress
from mobe_runtime.errors import MobeError

_STORED = torch.bfloat16
_LINEAR_TOKENS = 24  # for each dimension of the hidden states; these matrices see every token


class Traces:
    """On disk: a `Trace` for each MoE layer, and a `LinearMetric` for each other matrix.

    Gathering resumes at the layer where it stopped.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @staticmethod
    def disk_bytes(source: Architecture, tokens: int, single_pass: bool = False) -> int:
        layers = source.layers[-1:] if single_pass else source.layers
        states = (2 * len(layers) + 5) * tokens * source.geometry.hidden
        shapes = [
            linear.shape(source) for layer in (None, *layers) for linear in linears(source, layer)
        ]
        metrics = sum(out**2 * (out <= LARGEST_COVARIANCE) + size**2 for out, size in shapes)
        return states * _STORED.itemsize + metrics * 4 if tokens else 0

    def _path(self, kind: str, place: int | str) -> Path:
        return self._folder / f"{kind}-{place}.safetensors"

    def _load(self, kind: str, layer: int) -> torch.Tensor:
        return load_file(self._path(kind, layer))[kind]

    def _save(self, kind: str, layer: int, states: torch.Tensor) -> None:
        if not all(bound.isfinite() for bound in states.aminmax()):
            raise MobeError(f"The model's numbers overflow near layer {layer}. Check its weights.")
        write_tensors(self._path(kind, layer), {kind: states.to(_STORED)})

    def _save_metric(self, linear: Linear, metric: LinearMetric) -> None:
        fields = {name: field for name, field in metric._asdict().items() if field is not None}
        write_tensors(self._path("metric", linear.name), fields)

    def trace(self, layer: int, device: torch.device) -> Trace:
        return Trace(**load_file(self._path("trace", layer), device=str(device)))

    def metric(self, linear: Linear, device: torch.device) -> LinearMetric:
        return LinearMetric(**load_file(self._path("metric", linear.name), device=str(device)))

    def discard(self, source: Architecture, layer: int) -> None:
        metrics = [self._path("metric", linear.name) for linear in linears(source, layer)]
        for path in (self._path("trace", layer), self._path("input", layer), *metrics):
            path.unlink(missing_ok=True)

    def _save_layer(
        self, layer: int, trace: Trace | None, metrics: dict[Linear, LinearMetric]
    ) -> None:
        if trace:
            write_tensors(self._path("trace", layer), trace._asdict())
        for linear, metric in metrics.items():
            self._save_metric(linear, metric)

    def gather_forward(
        self, model: LayerwiseModel, windows: torch.Tensor, layer: int | None, seed: int
    ) -> None:
        """With no gradient from the later layers, noise stands in: all directions count alike."""
        if layer is None or not self._path("input", layer + 1).exists():
            embedded, depth = model.embed(windows), len(model.checkpoint.layers)
            generator = torch.Generator().manual_seed(seed + (depth if layer is None else layer))
            noise = torch.empty_like(embedded).normal_(generator=generator)
            if layer is None:
                gradient, head = _loss_gradient(model, self._load("input", depth), seed)
                metrics = _vocabulary_metrics(model, noise * gradient.std(), head)
                self._save_layer(depth, None, metrics)
                return
            states = self._load("input", layer) if layer else embedded
            self._save_layer(layer, *_backward(model, layer, states, noise)[1:])
            self._save("input", layer + 1, model.advance(layer, states))

    def gather(
        self, model: LayerwiseModel, windows: torch.Tensor, seed: int, progress: Progress
    ) -> None:
        # "input" i enters layer i, and "gradient" i is the loss's gradient there.
        depth = len(model.checkpoint.layers)
        backward = [i for i in range(depth + 1) if self._path("gradient", i).exists()]
        if 0 in backward:
            return
        embedded = model.embed(windows)
        if not backward:
            self._save("input", 0, embedded)
            reached = max(i for i in range(depth + 1) if self._path("input", i).exists())
            progress.start("Calibrating, forward", depth + 1, reached)
            for layer in range(reached, depth):
                self._save("input", layer + 1, model.advance(layer, self._load("input", layer)))
                progress.advance()
            gradient, head = _loss_gradient(model, self._load("input", depth), seed)
            self._save("head", depth, head)
            self._save("gradient", depth, gradient)
            progress.advance()
        del embedded
        reached = min(backward, default=depth)
        progress.start("Calibrating, backward", depth, depth - reached)
        for layer in reversed(range(reached)):
            gradient, trace, metrics = _backward(
                model, layer, self._load("input", layer), self._load("gradient", layer + 1)
            )
            if layer == 0:
                metrics |= _vocabulary_metrics(model, gradient, self._load("head", depth))
            self._save_layer(layer, trace, metrics)
            self._save("gradient", layer, gradient)
            self._path("gradient", layer + 1).unlink()
            self._path("input", layer).unlink()
            del gradient, trace, metrics
            progress.advance()


def _loss_gradient(
    model: LayerwiseModel, states: torch.Tensor, seed: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """With labels drawn from the model's own output, squared gradients estimate KL's curvature.

    Also gives the head's inputs, each scaled by the size of the gradient at its output.
    """
    generator = torch.Generator().manual_seed(seed)
    result, head = torch.empty_like(states), torch.empty_like(states)
    watching = model.watching(Linear.holding(OUTPUT_HEAD).name)
    with model.head(), watching as calls, torch.enable_grad():
        for window, state in enumerate(states):
            hidden = model.place(state[None]).requires_grad_()
            logits = model.logits(hidden)[0]
            error = logits.detach().softmax(-1)
            error[torch.arange(len(error)), sample(error, generator)[:, 0]] -= 1
            result[window] = torch.autograd.grad(logits, hidden, error)[0][0]
            size = error.norm(dim=1, keepdim=True) * model.checkpoint.decoder.logit_scale
            head[window] = calls.pop().inputs[0].detach()[0] * size
    return result, head


def _vocabulary_metrics(
    model: LayerwiseModel, gradient: torch.Tensor, head: torch.Tensor
) -> dict[Linear, LinearMetric]:
    """A row's error meets the gradient where it is looked up, and the input where it is scored."""
    checkpoint = model.checkpoint
    vectors = defaultdict(list, {EMBEDDING: [gradient * checkpoint.decoder.embedding_scale]})
    vectors[checkpoint.head_name].append(head)
    metrics = {}
    for name, uses in vectors.items():
        joined = model.place(torch.cat(uses).flatten(0, 1))
        metric = measure_linear_metric(joined, None, model.dtype)
        metrics[Linear.holding(name)] = metric._replace(scale=metric.scale * len(uses))
    return metrics


def _backward(
    model: LayerwiseModel, layer: int, inputs: torch.Tensor, gradients: torch.Tensor
) -> tuple[torch.Tensor, Trace | None, dict[Linear, LinearMetric]]:
    """The gradient at the layer's input, its `Trace` if it has experts, and its other metrics."""
    result = torch.empty_like(inputs)
    _, length, size = inputs.shape
    routed: list[list[torch.Tensor]] = []
    seen: dict[Linear, list[list[torch.Tensor]]] = defaultdict(list)
    with model.layer(layer), ExitStack() as hooks, torch.enable_grad():
        experts = hooks.enter_context(model.watching_experts(layer))
        watched = {
            linear: [hooks.enter_context(model.watching(module)) for module in linear.modules]
            for linear in linears(model.checkpoint, layer)
        }
        for batch in model.batches(inputs):
            hidden = model.place(inputs[batch]).requires_grad_()
            output = model.run(layer, hidden)
            calls = {linear: [each.pop() for each in parts] for linear, parts in watched.items()}
            if batch.start * length >= _LINEAR_TOKENS * size:
                calls = {}
            wanted = [call.output for group in (experts, *calls.values()) for call in group]
            result[batch], *found = torch.autograd.grad(
                output, [hidden, *wanted], model.place(gradients[batch])
            )
            if experts:
                (states, chosen, weights), added = experts.pop()
                effect = (added.float() * found[0]).sum(1)
                fields = states.to(_STORED), chosen.int(), weights.float(), found.pop(0).to(_STORED)
                routed.append([field.detach().cpu() for field in (*fields, effect)])
            for linear, parts in calls.items():
                joined = torch.cat([found.pop(0) for _ in parts], -1)
                seen[linear].append([parts[0].inputs[0].detach(), joined])
    metrics = {}
    for linear in watched:
        read, written = (column.flatten(0, -2) for column in _joined(seen.pop(linear)))
        metrics[linear] = measure_linear_metric(read, written, model.dtype)
    return result, Trace(*_joined(routed)) if routed else None, metrics


def _joined(batches: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    """Each field over all the batches, which it empties as it goes."""
    return [torch.cat([batch.pop(0) for batch in batches]) for _ in range(len(batches[0]))]
