"""The safetensors files of a folder, read one tensor at a time."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from mobe_converters.files import read_json, write_json
from mobe_runtime.errors import MobeError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_TYPES = FLOAT_TYPES | {"I32": torch.int32}

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Entry:
    file: Path
    shape: Shape
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _TYPES[self.dtype].itemsize


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    if not file.is_file():
        raise MobeError(f"{file} is missing. Download or copy the checkpoint again.")
    try:
        with safe_open(file, framework="pt") as handle:
            yield handle
    except (SafetensorError, OSError) as error:
        raise MobeError(
            f"{file} is cut short or damaged ({error}). Download or copy it again."
        ) from error


def _entries(files: list[Path]) -> dict[str, Entry]:
    entries = {}
    for file in files:
        with _opened(file) as handle:
            for name in handle.keys():  # noqa: SIM118 - the handle is not iterable
                view = handle.get_slice(name)
                entries[name] = Entry(file, tuple(view.get_shape()), view.get_dtype())
    return entries


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    index = folder / INDEX_FILE
    if not index.exists():
        raise MobeError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Only safetensors weights are "
            "read: pickled ones (.bin, .pt) can run code."
        )
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in weight_map.values()
    ):
        raise MobeError(f"{index} needs a weight_map that names files in its own folder.")
    return [folder / name for name in sorted(set(weight_map.values()))]


def write_index(folder: Path) -> None:
    """Lists the tensors of all the folder's safetensors files, as transformers expects."""
    entries = _entries(sorted(folder.glob("*.safetensors")))
    write_json(
        folder / INDEX_FILE,
        {
            "metadata": {"total_size": sum(entry.nbytes for entry in entries.values())},
            "weight_map": {name: entry.file.name for name, entry in entries.items()},
        },
    )


class TensorStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = _weight_files(folder)
        self.entries = _entries(self.files)

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise MobeError(f"The tensor {name} is missing from {self.folder}.")
        return self.entries[name]

    def require(self, shapes: Mapping[str, Shape], integer: bool = False) -> None:
        """Checks, from the headers alone, that these tensors are there and readable."""
        types = ["I32"] if integer else list(FLOAT_TYPES)
        for name, shape in shapes.items():
            entry = self.entry(name)
            if entry.shape != shape:
                raise MobeError(
                    f"The tensor {name} in {entry.file} has the shape {list(entry.shape)}, "
                    f"but config.json implies {list(shape)}."
                )
            if entry.dtype not in types:
                raise MobeError(
                    f"The tensor {name} in {entry.file} is {entry.dtype}, not {' or '.join(types)}."
                )

    def read(self, name: str, part: tuple[slice, ...] = ()) -> torch.Tensor:
        entry = self.entry(name)
        # Opened for each tensor, so that pages already read leave the process's memory.
        with _opened(entry.file) as handle:
            tensor: torch.Tensor = handle.get_tensor(name)[part]
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise MobeError(f"The tensor {name} in {entry.file} holds NaN or infinite values.")
        return tensor
