"""How plain checkpoints lay out a block's routed experts. `block` is a tensor name's prefix."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from mobe_converters.checkpoints.store import Shape, TensorStore
from mobe_converters.geometry import PROJECTIONS, Geometry


class ExpertLayout(Protocol):
    def shapes(self, block: str, geometry: Geometry) -> dict[str, Shape]: ...

    def read(
        self, store: TensorStore, block: str, projection: str, geometry: Geometry
    ) -> torch.Tensor:
        """[experts, out, in]"""

    def tensors(self, block: str, matrices: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The inverse of `read`, for all three projections."""


@dataclass(frozen=True)
class FusedExperts:
    """All experts in two tensors, the first with gate's rows and then up's."""

    gate_up: str
    down: str

    def shapes(self, block: str, geometry: Geometry) -> dict[str, Shape]:
        return {
            f"{block}.{self.gate_up}": (geometry.experts, 2 * geometry.width, geometry.hidden),
            f"{block}.{self.down}": geometry.shape("down"),
        }

    def read(
        self, store: TensorStore, block: str, projection: str, geometry: Geometry
    ) -> torch.Tensor:
        if projection == "down":
            return store.read(f"{block}.{self.down}")
        first = 0 if projection == "gate" else geometry.width
        rows = slice(first, first + geometry.width)
        return store.read(f"{block}.{self.gate_up}", (slice(None), rows))

    def tensors(self, block: str, matrices: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {
            f"{block}.{self.gate_up}": torch.cat([matrices["gate"], matrices["up"]], dim=1),
            f"{block}.{self.down}": matrices["down"],
        }


@dataclass(frozen=True)
class SeparateExperts:
    """One tensor for each expert and projection."""

    template: str

    def _names(self, block: str, projection: str, experts: int) -> list[str]:
        return [
            f"{block}.{self.template.format(expert=expert, projection=projection)}"
            for expert in range(experts)
        ]

    def shapes(self, block: str, geometry: Geometry) -> dict[str, Shape]:
        return {
            name: geometry.shape(projection)[1:]
            for projection in PROJECTIONS
            for name in self._names(block, projection, geometry.experts)
        }

    def read(
        self, store: TensorStore, block: str, projection: str, geometry: Geometry
    ) -> torch.Tensor:
        names = self._names(block, projection, geometry.experts)
        return torch.stack([store.read(name) for name in names])

    def tensors(self, block: str, matrices: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {
            name: matrix
            for projection, stack in matrices.items()
            for name, matrix in zip(self._names(block, projection, len(stack)), stack, strict=True)
        }


# What transformers' modules hold, and what it saves when told not to restore published names.
MODULE_LAYOUT = FusedExperts(gate_up="experts.gate_up_proj", down="experts.down_proj")
