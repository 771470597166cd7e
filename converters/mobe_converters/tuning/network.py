"""transformers' own model, whose layers fetch their weights when they run."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional
from torch.utils.checkpoint import checkpoint as recomputed

from mobe_converters.checkpoints.checkpoint import Checkpoint, Tensors
from mobe_converters.checkpoints.names import HEAD_BIAS, layer_prefix
from mobe_converters.devices import memory_bytes, multiplies_slowly
from mobe_converters.layerwise import module_weights
from mobe_converters.team import Team
from mobe_converters.tuning.experts import Experts
from mobe_converters.tuning.linears import GAIN, add_gains, plain_linears
from mobe_converters.tuning.sharding import ShardedLayer

# From a layer's tensors, or for None the rest, to those that it should run with.
Adjust = Callable[[int | None, Tensors], Tensors]

_USABLE_MEMORY = 0.6
_HEAD_ROWS = 1024  # at a time: MKL takes 1.6 times as long over a whole vocabulary


def choose_memory(checkpoint: Checkpoint, team: Team, dtype: torch.dtype, batch_tokens: int) -> str:
    """The fastest of `MEMORY_MODES` that fits."""
    geometry = checkpoint.geometry
    devices = team.size if team.device.type == "cuda" else 1  # ranks may share one host
    room = _USABLE_MEMORY * memory_bytes(team.device) * devices / dtype.itemsize
    kept = geometry.top_k * (geometry.hidden + 2 * geometry.width) + 16 * geometry.hidden
    if checkpoint.original_parameters + kept * batch_tokens * len(checkpoint.layers) <= room:
        return "whole"
    return "checkpointed" if checkpoint.original_parameters <= room else "blockwise"


class _Layer(nn.Module):
    def __init__(self, run: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.forward = run


class Network:
    """Every mode of `memory` computes the same numbers. A team shards the weights that it holds."""

    def __init__(self, checkpoint: Checkpoint, team: Team, dtype: torch.dtype, memory: str) -> None:
        device = team.device
        self.checkpoint, self.team, self.device = checkpoint, team, device
        self.adjust: Adjust = lambda _, tensors: tensors
        self._recomputes = memory != "whole"
        read = partial(_read, checkpoint, device, dtype)
        self._weights = lru_cache(maxsize=0 if memory == "blockwise" else None)(read)
        self._outer = read(None)
        model = checkpoint.new_skeleton(dtype)
        for layer in checkpoint.moe_layers:
            block = model.get_submodule(checkpoint.block(layer))
            block.experts = Experts(block.experts._apply_gate, block.experts.is_transposed)
        self._model, self._layers = model.model, model.model.layers
        add_gains(self._layers)
        self._model.rotary_emb.to(device)
        self._model.layers = nn.ModuleList(
            ShardedLayer(read(layer), partial(self._layer, layer), team)
            if team.size > 1 and memory != "blockwise"
            else _Layer(partial(self._layer, layer, partial(self._weights, layer)))
            for layer in checkpoint.layers
        )

    def release_layers(self) -> None:
        self._weights.cache_clear()

    def _layer(
        self, layer: int, weights: Callable[[], Tensors], hidden: torch.Tensor, **arguments: Any
    ) -> torch.Tensor:
        def run(hidden: torch.Tensor) -> Any:
            tensors = _under(layer_prefix(layer), self.adjust(layer, weights()))
            return functional_call(self._layers[layer], tensors, hidden, arguments)

        recomputes = self._recomputes and torch.is_grad_enabled()
        output: torch.Tensor = (
            recomputed(run, hidden, use_reentrant=False) if recomputes else run(hidden)
        )
        return output

    def states(self, tokens: torch.Tensor) -> torch.Tensor:
        """What the output head reads."""
        tensors = _under("model", self.adjust(None, self._outer))
        output = functional_call(self._model, tensors, tokens.to(self.device), {"use_cache": False})
        states: torch.Tensor = output.last_hidden_state
        return states

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        head = self._outer[self.checkpoint.head_name]
        scaled = states.to(self.device, torch.float32) * self.checkpoint.decoder.logit_scale
        bias = self._outer.get(HEAD_BIAS)
        if not multiplies_slowly(head):
            return functional.linear(scaled.to(head.dtype), head, bias).float()
        logits = torch.cat([functional.linear(scaled, rows) for rows in head.split(_HEAD_ROWS)], -1)
        return logits if bias is None else logits + bias


def _under(prefix: str, tensors: Tensors) -> Tensors:
    start = f"{prefix}."
    return {k.removeprefix(start): v for k, v in tensors.items() if k.startswith(start)}


def _read(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, layer: int | None
) -> Tensors:
    tensors = module_weights(checkpoint, layer, device, dtype)
    if layer is None:
        return tensors
    prefix, geometry = layer_prefix(layer), checkpoint.geometry
    linears = plain_linears(checkpoint.skeleton.get_submodule(prefix))
    rows: dict[str, tuple[int, ...]] = {
        f"{prefix}.{name}.weight": (module.out_features,) for name, module in linears.items()
    }
    if layer in checkpoint.moe_layers:
        for name, size in (("gate_up", 2 * geometry.width), ("down", geometry.hidden)):
            rows[f"{checkpoint.block(layer)}.experts.{name}"] = geometry.experts, size
    return tensors | {
        name + GAIN: torch.zeros(shape, device=device, dtype=dtype) for name, shape in rows.items()
    }
