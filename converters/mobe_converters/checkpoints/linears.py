"""The matrices outside the routed experts that an export packs, and the names that they go by."""

from dataclasses import dataclass

import torch
from torch import nn

from mobe_converters.checkpoints.architecture import Architecture
from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.names import EMBEDDING, layer_prefix


@dataclass(frozen=True)
class Linear:
    """Modules that read the same input, and so make one matrix."""

    modules: tuple[str, ...]

    @classmethod
    def of(cls, parent: str, *children: str) -> Linear:
        return cls(tuple(f"{parent}.{child}" for child in children))

    @classmethod
    def holding(cls, tensor: str) -> Linear:
        return cls((tensor.removesuffix(".weight"),))

    @property
    def name(self) -> str:
        first, *others = self.modules
        return "_".join([first, *(module.rpartition(".")[2] for module in others)])

    @property
    def tensors(self) -> list[str]:
        return [f"{module}.weight" for module in self.modules]

    def sizes(self, checkpoint: Architecture) -> list[int]:
        return [checkpoint.shapes[name][0] for name in self.tensors]

    def rows(self, checkpoint: Architecture, tensor: str) -> slice:
        """Where one of its tensors lies."""
        first = sum(self.sizes(checkpoint)[: self.tensors.index(tensor)])
        return slice(first, first + checkpoint.shapes[tensor][0])

    def shape(self, checkpoint: Architecture) -> tuple[int, int]:
        return sum(self.sizes(checkpoint)), checkpoint.shapes[self.tensors[0]][1]

    def weight(self, checkpoint: Checkpoint) -> torch.Tensor:
        return torch.cat([checkpoint.tensor(name) for name in self.tensors])


def latent_expansion(model: Architecture, layer: int) -> str | None:
    """Latent attention's matrix for keys and values. It is packed by head, and never below int8."""
    name = f"{layer_prefix(layer)}.self_attn.kv_b_proj.weight"
    return name if name in model.shapes else None


def attention_linears(model: Architecture, layer: int) -> list[Linear]:
    """In the order of their use."""
    module = f"{layer_prefix(layer)}.self_attn"
    if not latent_expansion(model, layer):
        groups = [["q_proj", "k_proj", "v_proj"]]
    elif f"{module}.q_proj.weight" in model.shapes:
        groups = [["q_proj", "kv_a_proj_with_mqa"]]
    else:
        groups = [["q_a_proj", "kv_a_proj_with_mqa"], ["q_b_proj"]]
    return [Linear.of(module, *children) for children in (*groups, ["o_proj"])]


def dense_linears(model: Architecture, layer: int) -> list[Linear]:
    """Of a dense layer, or of the shared experts if there are any."""
    for ending in ("", ".shared_experts", ".shared_expert"):
        module = model.block(layer) + ending
        if f"{module}.down_proj.weight" in model.shapes:
            return [Linear.of(module, "gate_proj", "up_proj"), Linear.of(module, "down_proj")]
    return []


def linears(model: Architecture, layer: int | None) -> list[Linear]:
    """A layer's; for None, the embedding and any head of its own."""
    if layer is None:
        return [Linear.holding(name) for name in dict.fromkeys((EMBEDDING, model.head_name))]
    if model.family.decoder:
        return attention_linears(model, layer) + dense_linears(model, layer)
    modules = model.skeleton.get_submodule(layer_prefix(layer)).named_modules()
    return [
        Linear.of(layer_prefix(layer), name)
        for name, module in modules
        if isinstance(module, nn.Linear) and module.out_features > model.geometry.experts
    ]
