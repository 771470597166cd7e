"""The safetensors files of a folder, read one tensor at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from mobe_converters.checkpoints.encodings import (
    ENCODINGS,
    FLOAT_TYPES,
    Encoding,
    Parts,
    Shape,
    is_finite,
)
from mobe_converters.checkpoints.names import layer_of
from mobe_converters.checkpoints.shards import INDEX_FILE, Entry, Shards, file_entries, opened
from mobe_converters.files import write_json
from mobe_runtime.errors import MobeError

_HEADER_LENGTH_BYTES = 8


def _tensor_bytes(file: Path) -> int:
    with file.open("rb") as stream:
        header = int.from_bytes(stream.read(_HEADER_LENGTH_BYTES), "little")
    return file.stat().st_size - _HEADER_LENGTH_BYTES - header


def write_index(folder: Path) -> None:
    """Lists the tensors of all the folder's safetensors files, as transformers expects."""
    files = sorted(folder.glob("*.safetensors"))
    write_json(
        folder / INDEX_FILE,
        {
            "metadata": {"total_size": sum(map(_tensor_bytes, files))},
            "weight_map": {name: file.name for file in files for name in file_entries(file)},
        },
    )


class TensorStore:
    """A weight that is stored quantised goes by the name that it would have in floating point."""

    def __init__(self, shards: Shards, scale_block: Shape) -> None:
        self.folder, self._shards, self._block = shards.folder, shards, scale_block
        self.files = shards.files()
        self.entries = {k: v for file in self.files for k, v in shards.entries(file).items()}
        self._required: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.entries or self.encoding(name) is not None

    @property
    def bytes(self) -> int:
        return sum(map(self._shards.size, self.files))

    @property
    def unused(self) -> list[str]:
        """The tensors that nothing has required."""
        return [name for name in self.entries if name not in self._required]

    def drop_through(self, last: int) -> None:
        """Borrowed shards go, unless they hold a later layer or something outside the layers."""
        places = ((layer_of(name), self.entries.get(name)) for name in self._required)
        wanted = {each.file for at, each in places if each and (at is None or at > last)}
        self._shards.drop(lambda file: file not in wanted)

    def read_ahead(self, layer: int) -> None:
        """Brings a layer's tensors into the system's file cache, and downloads them if need be."""
        for name in self._required & self.entries.keys():
            if layer_of(name) == layer:
                _read(name, self._shards.local(self.entries[name].file), ())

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
        return {
            ending: _read(name + ending, self._shards.local(entry.file), part)
            for ending, entry in entries.items()
        }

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
    with opened(file) as handle:
        tensor: torch.Tensor = handle.get_tensor(name)[part]
    if not is_finite(name, tensor):
        raise MobeError(f"The tensor {name} in {file} holds NaN or infinite values.")
    return tensor
