"""A checkpoint whose matrices are rounded: the work files between quantising and export."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open

from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.linears import linears
from mobe_converters.checkpoints.mobe import matrix_name
from mobe_converters.factoring.factors import Factors
from mobe_converters.files import write_tensors
from mobe_converters.quantising.grid import Rounded
from mobe_runtime.contract import TILE


def rounded_path(folder: Path, layer: int | None) -> Path:
    return folder / f"rounded-{layer}.safetensors"


def pool_name(matrix: str) -> str:
    return f"{matrix}.pool"


def write_rounded(folder: Path, layer: int | None, matrices: Mapping[str, Rounded]) -> None:
    tensors = {
        f"{name}.{field}": torch.as_tensor(value)
        for name, matrix in matrices.items()
        for field, value in vars(matrix).items()
    }
    write_tensors(rounded_path(folder, layer), tensors)


class RoundedCheckpoint(Checkpoint):
    """Reads as `exact` does, but with the very values that an export will hold."""

    def __init__(self, exact: Checkpoint, folder: Path) -> None:
        super().__init__(exact.folder, exact.settings)
        self.exact, self._rounded_folder = exact, folder
        self._places = {
            name: (layer, linear)
            for layer in (None, *self.layers)
            for linear in linears(self, layer)
            for name in linear.tensors
        }

    def rounded(self, layer: int | None, name: str) -> Rounded:
        with safe_open(rounded_path(self._rounded_folder, layer), "pt") as file:
            codes, scale, bits = (
                file.get_tensor(f"{name}.{key}") for key in Rounded.__match_args__
            )
        return Rounded(codes, scale, int(bits))

    def tensor(self, name: str) -> torch.Tensor:
        if name not in self._places:
            return self.exact.tensor(name)
        layer, linear = self._places[name]
        rows, columns = linear.shape(self)
        values = self.rounded(layer, linear.name).values()[:rows, :columns]
        part: torch.Tensor = values.split(linear.sizes(self))[linear.tensors.index(name)]
        return part

    def experts(self, layer: int, projection: str) -> torch.Tensor | Factors:
        name, geometry = matrix_name(layer, projection), self.geometry
        exact, own = self.exact.experts(layer, projection), self.rounded(layer, name).values()
        if isinstance(exact, torch.Tensor):
            return own[:, : exact.shape[1], : exact.shape[2]]
        pool = self.rounded(layer, pool_name(name)).values()
        if not geometry.pool_first(projection):
            own, pool = own.mT, pool.mT
        blocks = pool[:, : geometry.long].unflatten(0, (-1, TILE))
        return Factors(own[:, : geometry.short], blocks, exact.index)
