"""A checkpoint whose matrices are rounded: the work files between quantising and export."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open

from mobe_converters.checkpoints.checkpoint import Checkpoint, DerivedCheckpoint
from mobe_converters.checkpoints.linears import linears
from mobe_converters.checkpoints.names import matrix_name, matrix_place
from mobe_converters.factoring.factors import Bases, Factors, pool_blocks
from mobe_converters.files import write_tensors
from mobe_converters.quantising.grid import Rounded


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


def _read(folder: Path, layer: int | None, name: str) -> Rounded:
    with safe_open(rounded_path(folder, layer), "pt") as file:
        codes, scale, bits = (file.get_tensor(f"{name}.{key}") for key in Rounded.__match_args__)
    return Rounded(codes, scale, int(bits))


def read_pool(folder: Path, owner: str) -> Rounded:
    return _read(folder, matrix_place(owner)[0], pool_name(owner))


class RoundedCheckpoint(DerivedCheckpoint):
    """Reads as `exact` does, but with the very values that an export will hold."""

    def __init__(self, exact: Checkpoint, folder: Path) -> None:
        super().__init__(exact)
        self.exact, self.rounded_folder = exact, folder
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
            return self.exact.tensor(name)
        layer, linear = self._places[name]
        whole = self.rounded(layer, linear.name)
        rows, columns = linear.rows(self, name), self.shapes[name][1]
        return Rounded(whole.codes[rows], whole.scale[rows], whole.bits).values()[:, :columns]

    def usage(self, matrix: str) -> torch.Tensor:
        return self.exact.usage(matrix)

    def experts(self, layer: int, projection: str) -> torch.Tensor | Factors:
        name, geometry = matrix_name(layer, projection), self.geometry
        own = self.rounded(layer, name).values()
        if name not in self.factor_shapes:
            _, rows, columns = geometry.shape(projection)
            return own[:, :rows, :columns]
        pool_first = geometry.pool_first(projection)
        pool = pool_blocks(self.rounded_pool(name).values(), pool_first, geometry.long)
        bases = Bases(pool, self.usage(name), self.factor_shapes[name].activation)
        return Factors((own if pool_first else own.mT)[:, : geometry.short], bases)
