"""The safetensors files of a folder, read one tensor at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from mobe_converters.checkpoints.encodings import (
    ENCODINGS,
    FLOAT_TYPES,
    Encoding,
    Parts,
    Shape,
    is_finite,
)
from mobe_converters.files import read_json, write_json
from mobe_runtime.errors import MobeError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_HEADER_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Entry:
    file: Path
    shape: Shape
    dtype: str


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


def _tensor_bytes(file: Path) -> int:
    with file.open("rb") as opened:
        header = int.from_bytes(opened.read(_HEADER_LENGTH_BYTES), "little")
    return file.stat().st_size - _HEADER_LENGTH_BYTES - header


def write_index(folder: Path) -> None:
    """Lists the tensors of all the folder's safetensors files, as transformers expects."""
    files = sorted(folder.glob("*.safetensors"))
    entries = _entries(files)
    write_json(
        folder / INDEX_FILE,
        {
            "metadata": {"total_size": sum(map(_tensor_bytes, files))},
            "weight_map": {name: entry.file.name for name, entry in entries.items()},
        },
    )


class TensorStore:
    """A weight that is stored quantised goes by the name that it would have in floating point."""

    def __init__(self, folder: Path, scale_block: Shape) -> None:
        self.folder, self._block = folder, scale_block
        self.files = _weight_files(folder)
        self.entries = _entries(self.files)
        self._required: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.entries or self.encoding(name) is not None

    @property
    def bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def unused(self) -> list[str]:
        """The tensors that nothing has required."""
        return [name for name in self.entries if name not in self._required]

    def encoding(self, name: str) -> Encoding | None:
        for each in ENCODINGS:
            codes, scales = (self.entries.get(name + part) for part in (each.codes, each.scales))
            if codes and scales and codes.dtype == each.code_type:
                return each if scales.dtype in each.scale_types else None
        return None

    def _entries_of(self, name: str) -> dict[str, Entry]:
        if name not in self:
            raise MobeError(f"The tensor {name} is missing from {self.folder}.")
        encoding = self.encoding(name)
        endings = (encoding.codes, encoding.scales) if encoding else ("",)
        return {ending: self.entries[name + ending] for ending in endings}

    def shape(self, name: str) -> Shape:
        codes, *scales = self._entries_of(name).values()
        if not (encoding := self.encoding(name)):
            return codes.shape
        if shape := encoding.shape(codes.shape, scales[0].shape, self._block):
            return shape
        raise MobeError(
            f"The tensor {name}{encoding.scales} in {scales[0].file} has the shape "
            f"{list(scales[0].shape)}, which does not fit weights of {list(codes.shape)}."
        )

    def require(self, shapes: Mapping[str, Shape], integer: bool = False) -> None:
        """Checks, from the headers alone, that these tensors are there and readable."""
        types = ["I32"] if integer else list(FLOAT_TYPES)
        for name, shape in shapes.items():
            entries = self._entries_of(name)
            entry = next(iter(entries.values()))
            if self.shape(name) != shape:
                raise MobeError(
                    f"The tensor {name} in {entry.file} has the shape {list(self.shape(name))}, "
                    f"but config.json implies {list(shape)}."
                )
            if len(entries) == 1 and entry.dtype not in types:
                raise MobeError(
                    f"The tensor {name} in {entry.file} is {entry.dtype}, not "
                    f"{' or '.join(types)}, and has no scales."
                )
            self._required.update(name + ending for ending in (*entries, "_shape"))

    def parts(self, name: str, part: tuple[slice, ...] = ()) -> Parts:
        """Still encoded, unless `part` cuts across what shares a scale."""
        entries, shape = self._entries_of(name), self.shape(name)
        if any(entry.shape[: len(part)] != shape[: len(part)] for entry in entries.values()):
            return {"": self.read(name)[part]}
        return {end: _read(name + end, entry.file, part) for end, entry in entries.items()}

    def stacked(self, names: Sequence[str]) -> Parts:
        """Still encoded, if all are encoded alike."""
        kinds = {
            tuple((ending, entry.shape) for ending, entry in self._entries_of(name).items())
            for name in names
        }
        if len(kinds) > 1:
            return {"": torch.stack([self.read(name).float() for name in names])}
        each = [self.parts(name) for name in names]
        return {end: torch.stack([parts.pop(end) for parts in each]) for end in list(each[0])}

    def decoded(self, parts: Parts) -> torch.Tensor:
        for each in ENCODINGS:
            if parts.keys() == {each.codes, each.scales}:
                return each.decode(parts[each.codes], parts[each.scales], self._block)
        return parts[""]

    def read(self, name: str, part: tuple[slice, ...] = ()) -> torch.Tensor:
        return self.decoded(self.parts(name, part))


def _read(name: str, file: Path, part: tuple[slice, ...]) -> torch.Tensor:
    # Opened for each tensor, so that pages already read leave the process's memory.
    with _opened(file) as handle:
        tensor: torch.Tensor = handle.get_tensor(name)[part]
    if not is_finite(name, tensor):
        raise MobeError(f"The tensor {name} in {file} holds NaN or infinite values.")
    return tensor
