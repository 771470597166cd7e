"""Runs the calibration text forward and backward, and keeps what each MoE block saw."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from mobe_converters.factoring.metric import Trace
from mobe_converters.files import write_tensors
from mobe_converters.layerwise import LayerwiseModel
from mobe_converters.progress import Progress
from mobe_runtime.errors import MobeError

_STORED = torch.bfloat16


class Traces:
    """One `Trace` on disk for each MoE layer. Gathering resumes at the layer where it stopped."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @staticmethod
    def disk_bytes(tokens: int, hidden: int, layers: int) -> int:
        return (2 * layers + 4) * tokens * hidden * _STORED.itemsize

    def _path(self, kind: str, layer: int) -> Path:
        return self._folder / f"{kind}-{layer}.safetensors"

    def _load(self, kind: str, layer: int) -> torch.Tensor:
        return load_file(self._path(kind, layer))[kind]

    def _save(self, kind: str, layer: int, states: torch.Tensor) -> None:
        if not all(bound.isfinite() for bound in states.aminmax()):
            raise MobeError(f"The model's numbers overflow near layer {layer}. Check its weights.")
        write_tensors(self._path(kind, layer), {kind: states.to(_STORED)})

    def trace(self, layer: int, device: torch.device) -> Trace:
        return Trace(**load_file(self._path("trace", layer), device=str(device)))

    def discard(self, layer: int) -> None:
        self._path("trace", layer).unlink(missing_ok=True)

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
            self._save("gradient", depth, _loss_gradient(model, self._load("input", depth), seed))
            progress.advance()
        reached = min(backward, default=depth)
        progress.start("Calibrating, backward", depth, depth - reached)
        for layer in reversed(range(reached)):
            gradient, trace = _backward(
                model, layer, self._load("input", layer), self._load("gradient", layer + 1)
            )
            if trace:
                write_tensors(self._path("trace", layer), trace)
            self._save("gradient", layer, gradient)
            self._path("gradient", layer + 1).unlink()
            self._path("input", layer).unlink()
            progress.advance()


def _loss_gradient(model: LayerwiseModel, states: torch.Tensor, seed: int) -> torch.Tensor:
    """With labels drawn from the model's own output, squared gradients estimate KL's curvature."""
    generator = torch.Generator().manual_seed(seed)
    result = torch.empty_like(states)
    with model.head(), torch.enable_grad():
        for window, state in enumerate(states):
            hidden = model.place(state[None]).requires_grad_()
            logits = model.logits(hidden)[0]
            error = logits.detach().softmax(-1)
            cumulative = error.cumsum(-1)
            draws = torch.rand(len(error), 1, generator=generator).to(error.device)
            labels = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
            error[torch.arange(len(error)), labels[:, 0].clamp(max=error.shape[1] - 1)] -= 1
            result[window] = torch.autograd.grad(logits, hidden, error)[0][0]
    return result


def _backward(
    model: LayerwiseModel, layer: int, inputs: torch.Tensor, gradients: torch.Tensor
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The gradient at the layer's input, and the fields of its `Trace` if it has experts."""
    result = torch.empty_like(inputs)
    parts: list[tuple[torch.Tensor, ...]] = []
    with model.layer(layer), model.watching_experts(layer) as calls, torch.enable_grad():
        for batch in model.batches(inputs):
            hidden = model.place(inputs[batch]).requires_grad_()
            output = model.run(layer, hidden)
            watched = [hidden, *(call.output for call in calls)]
            found = torch.autograd.grad(output, watched, model.place(gradients[batch]))
            result[batch] = found[0]
            if calls:
                routed, chosen, weights, _ = calls.pop()
                fields = (routed.to(_STORED), chosen.int(), weights.float(), found[1].to(_STORED))
                parts.append(tuple(field.detach().cpu() for field in fields))
    columns = map(torch.cat, zip(*parts, strict=True))
    return result, dict(zip(Trace._fields, columns, strict=False))
