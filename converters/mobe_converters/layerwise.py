"""transformers' own forward pass, with one layer's weights in memory at a time."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.names import EMBEDDING, OUTPUT_HEAD
from mobe_converters.cuda_ops import PackedExperts
from mobe_converters.streaming import ExpertWeights, StreamedExperts, holds_experts

_BATCH_TOKENS = 2048
_GROUPED_MM_ALIGNMENT = 8


class Call(NamedTuple):
    inputs: tuple[torch.Tensor, ...]
    output: torch.Tensor


def sample(probabilities: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """One token for each row, [rows, 1]. The generator is the CPU's, whatever the device."""
    cumulative = probabilities.cumsum(-1)
    draws = torch.rand(len(cumulative), 1, generator=generator).to(cumulative.device)
    tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
    return tokens.clamp(max=cumulative.shape[1] - 1)


def module_weights(
    checkpoint: Checkpoint,
    layer: int | None,
    device: torch.device,
    dtype: torch.dtype,
    experts: bool = True,
) -> dict[str, torch.Tensor]:
    """A layer's, or for None the rest, as transformers' modules hold them."""
    # Buffers are routers' biases, whose small differences bf16 would lose.
    tensors = {
        name: checkpoint.tensor(name).to(device, None if name in checkpoint.buffers else dtype)
        for name in checkpoint.names(layer)
    }
    if experts and layer is not None and layer in checkpoint.moe_layers:
        tensors |= ExpertWeights(checkpoint, layer, device, dtype).whole()
    return tensors


class _Tap(nn.Module):
    """Stands in for a layer: records what the model passes it, and answers with `output`."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.output: torch.Tensor | None = None
        # Some models ask a layer for its kind.
        vars(self).update({k: v for k, v in vars(layer).items() if isinstance(v, str)})

    def forward(self, hidden: torch.Tensor, *others: Any, **arguments: Any) -> torch.Tensor:
        self.hidden, self.others, self.arguments = hidden, others, arguments
        return hidden if self.output is None else self.output


class LayerwiseModel:
    """Runs windows of equal length. States are [windows, length, hidden], on the CPU."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        packs_experts: bool = False,
    ) -> None:
        """`packs_experts` runs them on our CUDA kernels, with no gradients."""
        self._packs = packs_experts
        self.checkpoint, self.device, self.dtype = checkpoint, device, dtype
        geometry = checkpoint.geometry
        aligned = not any(size % _GROUPED_MM_ALIGNMENT for size in (geometry.short, geometry.long))
        self._holds = not packs_experts and holds_experts(checkpoint, device, dtype)
        # Grouped products are the faster in bf16, and the slower in fp32.
        experts = "grouped_mm" if dtype == torch.bfloat16 and aligned and self._holds else "eager"
        self._model = checkpoint.new_skeleton(dtype, experts)
        if hasattr(self._model.model, "rotary_emb"):
            self._model.model.rotary_emb.to(device)
        self._layers = self._model.model.layers
        # With taps for layers, the model's own code still scales, masks and rotates.
        self._taps = [_Tap(layer) for layer in self._layers]
        self._model.model.layers = nn.ModuleList(self._taps)

    @staticmethod
    def batches(states: torch.Tensor) -> list[slice]:
        size = max(1, _BATCH_TOKENS // states.shape[1])
        return [slice(start, start + size) for start in range(0, len(states), size)]

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self.dtype)

    def _weight(self, name: str) -> torch.Tensor:
        return self.place(self.checkpoint.tensor(name))

    @contextmanager
    def _loaded(self, module: nn.Module, tensors: dict[str, torch.Tensor]) -> Iterator[None]:
        for name in list(tensors):
            owner, _, attribute = name.rpartition(".")
            weight = nn.Parameter(tensors.pop(name), requires_grad=False)
            setattr(module.get_submodule(owner), attribute, weight)
        try:
            yield
        finally:
            for owner_module in module.modules():
                for attribute, weight in list(owner_module.named_parameters(recurse=False)):
                    setattr(owner_module, attribute, nn.Parameter(weight.to("meta"), False))

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        """The first layer's input. It also fixes the length of the windows for what follows."""
        self._taps[-1].output = None
        names = [name for name in self.checkpoint.names(None) if name != OUTPUT_HEAD]
        states = []
        with self._loaded(self._model, {name: self._weight(name) for name in names}):
            # One window at a time leaves masks and angles that broadcast over any batch.
            for window in tokens.split(1):
                self._model.model(input_ids=window.to(self.device), use_cache=False)
                states.append(self._taps[0].hidden.cpu())
        return torch.cat(states)

    @contextmanager
    def layer(self, index: int) -> Iterator[None]:
        """Holds a layer's weights, for `run`."""
        weights = module_weights(self.checkpoint, index, self.device, self.dtype, self._holds)
        tensors = {name.split(".", 3)[3]: weights.pop(name) for name in list(weights)}
        with self._standing_in(index), self._loaded(self._layers[index], tensors):
            yield

    @contextmanager
    def _standing_in(self, index: int) -> Iterator[None]:
        if self._holds or index not in self.checkpoint.moe_layers:
            yield
            return
        block = self._layers[index].get_submodule(self.checkpoint.family.block)
        own = block.experts
        block.experts = (
            PackedExperts.of(self.checkpoint, index, self.device)
            if self._packs
            else StreamedExperts(
                own, ExpertWeights(self.checkpoint, index, self.device, self.dtype)
            )
        )
        try:
            yield
        finally:
            block.experts = own

    @contextmanager
    def watching(self, name: str) -> Iterator[list[Call]]:
        """A list that grows with each call of the module of that name."""
        inside = name.removeprefix("model.layers.")
        module = (self._model if inside == name else self._layers).get_submodule(inside)
        calls: list[Call] = []
        with module.register_forward_hook(lambda _, *call: calls.append(Call(*call))):
            yield calls

    def watching_experts(self, index: int) -> AbstractContextManager[list[Call]]:
        """The inputs are the hidden states, the chosen experts and their weights."""
        if index not in self.checkpoint.moe_layers:
            return nullcontext([])
        return self.watching(f"{self.checkpoint.block(index)}.experts")

    def run(self, index: int, hidden: torch.Tensor) -> torch.Tensor:
        tap = self._taps[index]
        output: torch.Tensor = self._layers[index](hidden, *tap.others, **tap.arguments)
        return output

    def run_all(self, index: int, states: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(states)
        for batch in self.batches(states):
            result[batch] = self.run(index, self.place(states[batch]))
        return result

    def advance(self, index: int, states: torch.Tensor) -> torch.Tensor:
        """All the windows through one layer."""
        with self.layer(index):
            return self.run_all(index, states)

    @contextmanager
    def head(self) -> Iterator[None]:
        """Holds the last norm and the output head, for `logits`."""
        checkpoint = self.checkpoint
        names = [name for name in checkpoint.names(None) if name not in (EMBEDDING, OUTPUT_HEAD)]
        tensors = {name: self._weight(name) for name in names}
        with self._loaded(self._model, tensors | {OUTPUT_HEAD: self._weight(checkpoint.head_name)}):
            yield

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """From the last layer's output."""
        self._taps[-1].output = hidden
        logits: torch.Tensor = self._model(inputs_embeds=hidden.detach(), use_cache=False).logits
        return logits.float()
