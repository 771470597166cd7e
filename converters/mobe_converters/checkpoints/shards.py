"""The safetensors files that hold a checkpoint's weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from mobe_converters.checkpoints.encodings import Shape
from mobe_converters.files import read_json
from mobe_runtime.errors import MobeError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class Entry:
    file: Path
    shape: Shape
    dtype: str


@contextmanager
def opened(file: Path) -> Iterator[Any]:
    if not file.is_file():
        raise MobeError(f"{file} is missing. Download or copy the checkpoint again.")
    try:
        with safe_open(file, framework="pt") as handle:
            yield handle
    except (SafetensorError, OSError) as error:
        raise MobeError(
            f"{file} is cut short or damaged ({error}). Download or copy it again."
        ) from error


def file_entries(file: Path) -> dict[str, Entry]:
    with opened(file) as handle:
        views = {name: handle.get_slice(name) for name in handle.keys()}  # noqa: SIM118 - no iter
        return {k: Entry(file, tuple(v.get_shape()), v.get_dtype()) for k, v in views.items()}


def stamp(file: Path) -> tuple[str | int, ...]:
    """It changes with the file, since no write leaves ctime as it is.

    Hashing the weights would take as long as a pass over them.
    """
    status = file.stat()
    return str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Shards:
    """In a folder of the user's, which is never changed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has(self, file: Path) -> bool:
        return file.exists()

    def files(self) -> list[Path]:
        folder, index = self.folder, self.folder / INDEX_FILE
        if (folder / SINGLE_FILE).exists() or (
            not index.exists() and self.has(folder / SINGLE_FILE)
        ):
            return [folder / SINGLE_FILE]
        if not index.exists():
            raise MobeError(
                f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Only safetensors weights "
                "are read: pickled ones (.bin, .pt) can run code."
            )
        weight_map = read_json(index).get("weight_map")
        if not isinstance(weight_map, dict) or not all(
            isinstance(name, str) and Path(name).name == name for name in weight_map.values()
        ):
            raise MobeError(f"{index} needs a weight_map that names files in its own folder.")
        return [folder / name for name in sorted(set(weight_map.values()))]

    def entries(self, file: Path) -> dict[str, Entry]:
        return file_entries(file)

    def size(self, file: Path) -> int:
        return file.stat().st_size

    def stamp(self, file: Path) -> tuple[str | int, ...]:
        return stamp(file)

    def missing(self) -> list[Path]:
        """Those that are yet to be downloaded."""
        return []

    def local(self, file: Path) -> Path:
        """Where it can be read."""
        return file

    def borrow_into(self, folder: Path) -> None:
        """Downloads go there from now on, for `drop`."""

    def drop(self, is_spent: Callable[[Path], bool]) -> None:
        """Deletes those that were borrowed."""
