"""A model's pass over windows of tokens: its logits, and the experts that it chose."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.evaluation.piecewise import PiecewiseRun, is_too_large
from mobe_converters.layerwise import LayerwiseModel
from mobe_converters.onnx_export.stages import whole_model
from mobe_converters.progress import Progress
from mobe_runtime import contract
from mobe_runtime.decoder import Decoder

_LAYER_OF_NODE = re.compile(r"layers\.(\d+)/")


class Run(Protocol):
    routing: dict[int, torch.Tensor]  # [tokens, top k] by layer, once `logits` has ended

    def logits(self) -> Iterator[torch.Tensor]:
        """[length, vocabulary] for each window."""


class CheckpointRun:
    """In fp32, a layer at a time. Making one runs all but the output head."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        windows: torch.Tensor,
        device: torch.device,
        stage: str,
        progress: Progress,
    ) -> None:
        model = self._model = LayerwiseModel(checkpoint, device, torch.float32)
        self.routing: dict[int, torch.Tensor] = {}
        progress.start(stage, len(checkpoint.layers))
        self._states = model.embed(windows)
        for layer in checkpoint.layers:
            with model.layer(layer), model.watching_experts(layer) as calls:
                self._states = model.run_all(layer, self._states)
            if calls:
                self.routing[layer] = torch.cat([call.inputs[1].cpu() for call in calls])
            progress.advance()

    def logits(self) -> Iterator[torch.Tensor]:
        with self._model.head():
            for state in self._states.split(1):
                yield self._model.logits(self._model.place(state))[0].cpu()


class OnnxRun:
    """Through our kernels. `taps` names the graph's outputs that hold each layer's routing."""

    def __init__(
        self, decoder: Decoder, windows: torch.Tensor, taps: dict[int, str] | None = None
    ) -> None:
        self._decoder, self._windows, self._taps = decoder, windows, taps or {}
        self.routing: dict[int, torch.Tensor] = {}

    def logits(self) -> Iterator[torch.Tensor]:
        chosen = []
        for window in self._windows.split(1):
            logits, *experts = self._decoder.inspect(window.numpy(), [*self._taps.values()])
            chosen.append(experts)
            yield torch.from_numpy(logits[0])
        for layer, parts in zip(self._taps, zip(*chosen, strict=True), strict=True):
            self.routing[layer] = torch.from_numpy(np.concatenate(parts)).flatten(0, 1)


def onnx_run(path: Path, windows: torch.Tensor) -> Run:
    return (
        PiecewiseRun(path, windows, {}) if is_too_large(path) else OnnxRun(Decoder(path), windows)
    )


class TappedModel:
    """An exported file, opened with its routers' choices as further outputs."""

    def __init__(self, path: Path) -> None:
        Decoder(path)  # refuses a missing, damaged or foreign file, and says which
        model = whole_model(path)
        shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
        self.taps: dict[int, str] = {}
        self.experts: dict[int, int] = {}  # how many each MoE layer has
        for node in model.graph.node:
            if node.op_type == contract.EXPERTS_OP and (scope := _LAYER_OF_NODE.match(node.name)):
                inputs = dict(zip(contract.EXPERTS_INPUTS, node.input, strict=False))
                self.taps[int(scope[1])] = inputs["experts"]
                self.experts[int(scope[1])] = shapes[inputs["gate_weight"]][0]
                model.graph.output.add(name=inputs["experts"])
        self.decoder = Decoder(path, graph=model.SerializeToString())

    def run(self, windows: torch.Tensor) -> Run:
        if is_too_large(self.decoder.path):
            return PiecewiseRun(self.decoder.path, windows, self.taps)
        return OnnxRun(self.decoder, windows, self.taps)
