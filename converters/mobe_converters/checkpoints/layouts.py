"""How plain checkpoints lay out a block's routed experts. `block` is a tensor name's prefix."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from mobe_converters.checkpoints.encodings import Parts, Shape
from mobe_converters.checkpoints.store import TensorStore
from mobe_converters.geometry import PROJECTIONS, Geometry


class ExpertLayout(Protocol):
    def shapes(self, block: str, geometry: Geometry) -> dict[str, Shape]: ...

    def parts(self, store: TensorStore, block: str, projection: str, experts: range) -> Parts:
        """Of [experts, out, in], still encoded."""

    def tensors(self, block: str, matrices: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """To store, for all three projections."""


@dataclass(frozen=True)
class FusedExperts:
    """All experts in two tensors. By default, as most of transformers' modules hold them."""

    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    interleaved: bool = False  # gate's and up's rows alternate; otherwise gate's come first
    transposed: bool = False

    def shapes(self, block: str, geometry: Geometry) -> dict[str, Shape]:
        turn = -1 if self.transposed else 1
        sides = {
            self.gate_up: (2 * geometry.width, geometry.hidden),
            self.down: (geometry.hidden, geometry.width),
        }
        return {
            f"{block}.{name}": (geometry.experts, *each[::turn]) for name, each in sides.items()
        }

    def rows(self, projection: str, count: int) -> slice:
        """Gate's or up's, of so many in all."""
        second = projection == "up"
        if self.interleaved:
            return slice(int(second), None, 2)
        return slice(count // 2, None) if second else slice(count // 2)

    def joined(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        """Along the second axis."""
        if self.interleaved:
            return torch.stack([gate, up], 2).flatten(1, 2)
        return torch.cat([gate, up], 1)

    def parts(self, store: TensorStore, block: str, projection: str, experts: range) -> Parts:
        name = f"{block}.{self.down if projection == 'down' else self.gate_up}"
        count = store.shape(name)[2 if self.transposed else 1]
        rows = slice(None) if projection == "down" else self.rows(projection, count)
        chosen = slice(experts.start, experts.stop, experts.step)
        if self.transposed:
            return {"": store.read(name, (chosen, slice(None), rows)).mT}
        return store.parts(name, (chosen, rows))

    def tensors(self, block: str, matrices: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        fused = {
            f"{block}.{self.gate_up}": self.joined(matrices["gate"], matrices["up"]),
            f"{block}.{self.down}": matrices["down"],
        }
        return {name: each.mT if self.transposed else each for name, each in fused.items()}


@dataclass(frozen=True)
class SeparateExperts:
    """One tensor for each expert and projection."""

    modules: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def names(self, block: str, projection: str, experts: range) -> list[str]:
        module = self.modules[PROJECTIONS.index(projection)]
        return [f"{block}.experts.{expert}.{module}.weight" for expert in experts]

    def shapes(self, block: str, geometry: Geometry) -> dict[str, Shape]:
        return {
            name: geometry.shape(projection)[1:]
            for projection in PROJECTIONS
            for name in self.names(block, projection, range(geometry.experts))
        }

    def parts(self, store: TensorStore, block: str, projection: str, experts: range) -> Parts:
        return store.stacked(self.names(block, projection, experts))

    def tensors(self, block: str, matrices: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {
            name: matrix
            for projection, stack in matrices.items()
            for name, matrix in zip(
                self.names(block, projection, range(len(stack))), stack, strict=True
            )
        }


NAMED_EXPERTS = SeparateExperts()
NUMBERED_EXPERTS = SeparateExperts(("w1", "w3", "w2"))
GRANITE_EXPERTS = FusedExperts(gate_up="input_linear.weight", down="output_linear.weight")
