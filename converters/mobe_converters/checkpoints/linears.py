"""The matrices outside the routed experts that an export packs, and the names that they go by."""

from dataclasses import dataclass

import torch

from mobe_converters.checkpoints.checkpoint import EMBEDDING, Checkpoint, layer_prefix


@dataclass(frozen=True)
class Linear:
    """Modules that read the same input, and so make one matrix."""

    modules: tuple[str, ...]

    @classmethod
    def of(cls, parent: str, *children: str) -> "Linear":
        return cls(tuple(f"{parent}.{child}" for child in children))

    @classmethod
    def holding(cls, tensor: str) -> "Linear":
        return cls((tensor.removesuffix(".weight"),))

    @property
    def name(self) -> str:
        first, *others = self.modules
        return "_".join([first, *(module.rpartition(".")[2] for module in others)])

    @property
    def tensors(self) -> list[str]:
        return [f"{module}.weight" for module in self.modules]

    def sizes(self, checkpoint: Checkpoint) -> list[int]:
        return [checkpoint.shapes[name][0] for name in self.tensors]

    def rows(self, checkpoint: Checkpoint, tensor: str) -> slice:
        """Where one of its tensors lies."""
        first = sum(self.sizes(checkpoint)[: self.tensors.index(tensor)])
        return slice(first, first + checkpoint.shapes[tensor][0])

    def shape(self, checkpoint: Checkpoint) -> tuple[int, int]:
        return sum(self.sizes(checkpoint)), checkpoint.shapes[self.tensors[0]][1]

    def weight(self, checkpoint: Checkpoint) -> torch.Tensor:
        return torch.cat([checkpoint.tensor(name) for name in self.tensors])


def attention_linears(layer: int) -> tuple[Linear, Linear]:
    module = f"{layer_prefix(layer)}.self_attn"
    return Linear.of(module, "q_proj", "k_proj", "v_proj"), Linear.of(module, "o_proj")


def dense_linears(checkpoint: Checkpoint, layer: int) -> tuple[Linear, Linear]:
    module = checkpoint.block(layer)
    return Linear.of(module, "gate_proj", "up_proj"), Linear.of(module, "down_proj")


def linears(checkpoint: Checkpoint, layer: int | None) -> list[Linear]:
    """A layer's; for None, the embedding and any head of its own."""
    if layer is None:
        return [Linear.holding(name) for name in dict.fromkeys((EMBEDDING, checkpoint.head_name))]
    dense = () if layer in checkpoint.moe_layers else dense_linears(checkpoint, layer)
    return [*attention_linears(layer), *dense]
