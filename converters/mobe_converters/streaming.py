"""A layer's experts for transformers' forward pass: all held, or read a group at a time."""

from functools import partial

import torch
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint as recomputed

from mobe_converters.checkpoints.architecture import Architecture
from mobe_converters.checkpoints.checkpoint import Checkpoint, Tensors
from mobe_converters.devices import memory_bytes
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.stacks import Room, joined

_HELD_SHARES = {"cpu": 1 / 8, "cuda": 1 / 3}  # of the memory


def holds_experts(model: Architecture, device: torch.device, dtype: torch.dtype) -> bool:
    size = len(PROJECTIONS) * model.geometry.parameters * dtype.itemsize
    return size <= _HELD_SHARES[device.type] * memory_bytes(device)


class ExpertWeights:
    """One layer's, as transformers' module holds them."""

    def __init__(
        self, checkpoint: Checkpoint, layer: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._stacks = {name: checkpoint.dense_experts(layer, name) for name in PROJECTIONS}
        self._layout, self._device, self._dtype = checkpoint.module_layout, device, dtype
        self._block = checkpoint.block(layer)
        self.groups = Room(device).groups(checkpoint.geometry.shape("gate"))

    def read(self, group: slice) -> Tensors:
        matrices = {
            name: stack[group].to(self._device, self._dtype).contiguous()
            for name, stack in self._stacks.items()
        }
        return self._layout.tensors(self._block, matrices)

    def whole(self) -> Tensors:
        names = (f"{self._block}.{name}" for name in (self._layout.gate_up, self._layout.down))
        tensors = joined(self.groups, lambda group: [*self.read(group).values()])
        return dict(zip(names, tensors, strict=True))


class StreamedExperts(nn.Module):
    """Stands in for transformers' module, which runs each group. A backward pass reads them again.

    Its parameters, if it is given any, are the experts' biases.
    """

    def __init__(self, module: nn.Module, weights: ExpertWeights) -> None:
        super().__init__()
        self._call, self._weights = partial(functional_call, module), weights

    def _run(self, group: slice, *inputs: torch.Tensor) -> torch.Tensor:
        tensors = {k.rpartition(".")[2]: v for k, v in self._weights.read(group).items()}
        biases = {name: bias[group] for name, bias in self.named_parameters()}
        output: torch.Tensor = self._call(tensors | biases, inputs)
        return output

    def forward(
        self, hidden: torch.Tensor, chosen: torch.Tensor, routing: torch.Tensor
    ) -> torch.Tensor:
        total = torch.zeros_like(hidden, dtype=torch.float32)
        for group in self._weights.groups:
            tokens, slots = torch.where((chosen >= group.start) & (chosen < group.stop))
            if len(tokens):
                picks = chosen[tokens, slots, None] - group.start, routing[tokens, slots, None]
                output = recomputed(self._run, group, hidden[tokens], *picks, use_reentrant=False)
                total.index_add_(0, tokens, output.float())
        return total.to(hidden.dtype)
