"""A checkpoint whose matrices are rounded: the work files between quantising and export."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open

from mobe_converters.checkpoints.checkpoint import Checkpoint, DerivedCheckpoint, Tensors
from mobe_converters.checkpoints.linears import linears
from mobe_converters.checkpoints.names import layer_of, matrix_name, matrix_place
from mobe_converters.factoring.factors import Bases, Factors, FactorShape, pool_blocks
from mobe_converters.files import write_tensors
from mobe_converters.quantising.grid import Rounded
from mobe_converters.stacks import Lazy, Stack


def rounded_path(folder: Path, layer: int | None) -> Path:
    return folder / f"rounded-{layer}.safetensors"


def pool_name(matrix: str) -> str:
    return f"{matrix}.pool"


def usage_name(matrix: str) -> str:
    return f"{matrix}.usage"


def write_rounded(
    folder: Path, layer: int | None, matrices: Mapping[str, Rounded], exact: Tensors
) -> None:
    """`exact` is all the layer's other tensors, so that an export needs no more."""
    tensors = {
        f"{name}.{field}": torch.as_tensor(value)
        for name, matrix in matrices.items()
        for field, value in vars(matrix).items()
    }
    write_tensors(rounded_path(folder, layer), tensors | exact)


def _tensor(folder: Path, layer: int | None, name: str) -> torch.Tensor:
    with safe_open(rounded_path(folder, layer), "pt") as file:
        tensor: torch.Tensor = file.get_tensor(name)
    return tensor


def _read(folder: Path, layer: int | None, name: str) -> Rounded:
    codes, scale, bits = (_tensor(folder, layer, f"{name}.{key}") for key in Rounded.__match_args__)
    return Rounded(codes, scale, int(bits))


def read_pool(folder: Path, owner: str) -> Rounded:
    return _read(folder, matrix_place(owner)[0], pool_name(owner))


class RoundedCheckpoint(DerivedCheckpoint):
    """`source` with the very values that an export will hold. It reads none of that one's."""

    def __init__(self, source: Checkpoint, shapes: Mapping[str, FactorShape], folder: Path) -> None:
        super().__init__(source)
        self.factor_shapes, self.rounded_folder = dict(shapes), folder
        self._places = {
            name: (layer, linear)
            for layer in (None, *self.layers)
            for linear in linears(self, layer)
            for name in linear.tensors
        }

    def rounded(self, layer: int | None, name: str) -> Rounded:
        return _read(self.rounded_folder, layer, name)

    def rounded_pool(self, matrix: str) -> Rounded:
        return read_pool(self.rounded_folder, self.factor_shapes[matrix].owner(matrix))

    def tensor(self, name: str) -> torch.Tensor:
        if name not in self._places:
            return _tensor(self.rounded_folder, layer_of(name), name)
        layer, linear = self._places[name]
        own = self.rounded(layer, linear.name).part(linear.rows(self, name))
        return own.values()[:, : self.shapes[name][1]]

    def usage(self, matrix: str) -> torch.Tensor:
        return _tensor(self.rounded_folder, layer_of(matrix), usage_name(matrix))

    def experts(self, layer: int, projection: str) -> Stack | Factors:
        name, geometry = matrix_name(layer, projection), self.geometry
        rounded = self.rounded(layer, name)
        if name not in self.factor_shapes:
            _, rows, columns = shape = geometry.shape(projection)
            return Lazy(shape, lambda chosen: rounded.part(chosen).values()[:, :rows, :columns])
        own = rounded.values()
        pool_first = geometry.pool_first(projection)
        pool = pool_blocks(self.rounded_pool(name).values(), pool_first, geometry.long)
        bases = Bases(pool, self.usage(name), self.factor_shapes[name].activation)
        return Factors((own if pool_first else own.mT)[:, : geometry.short], bases)
