"""Writing files so that a failure or a kill never leaves half of one."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import save_file

from mobe_converters.options import size_words
from mobe_runtime.errors import MobeError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise MobeError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise MobeError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise MobeError(f"{path} must hold a JSON object.")
    return content


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` in whatever goes wrong with the disk."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise MobeError(f"Cannot write {path}: {cause}.") from error


@contextmanager
def _atomically(path: Path) -> Iterator[Path]:
    with (
        writing(path),
        scratch_folder(
            path.with_name(f".{path.name}.partial-{os.environ.get('RANK', 0)}")
        ) as folder,
    ):
        partial = folder / path.name
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # safetensors ignores the umask
        partial.replace(path)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with _atomically(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    contiguous = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    with _atomically(path) as partial:
        save_file(contiguous, partial, metadata={"format": "pt"})


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """An empty folder that goes away afterwards, with whatever a killed run left in it."""
    shutil.rmtree(folder, ignore_errors=True)
    with writing(folder):
        folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Keeps a second run from writing to `path` at the same time."""
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        with writing(path):
            lock.acquire(blocking=False)
    except MobeError as error:
        if isinstance(error.__cause__, Timeout):
            raise MobeError(f"Another run is writing {path}. Wait for it to end.") from None
        raise
    try:
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


@contextmanager
def staged(outputs: Sequence[Path]) -> Iterator[Path]:
    """A folder in which to build `outputs`, which are siblings. They appear only if all is well.

    The first output is the one that users open. It leaves first and arrives last, so that an
    old one is never seen beside new companions.
    """
    main = outputs[0]
    with exclusive(main), scratch_folder(main.with_name(f".{main.name}.partial")) as folder:
        yield folder
        with writing(main):
            replaced = folder / ".replaced"
            replaced.mkdir()
            for output in filter(os.path.lexists, outputs):
                output.rename(replaced / output.name)
            for output in reversed(outputs):
                (folder / output.name).rename(output)


def copy_folder(folder: Path, copy: Path, link: bool) -> None:
    """Of its files. Never `link` a user's folder: a change to one would reach the other."""
    with writing(copy):
        copy.mkdir()
        for file in filter(Path.is_file, folder.iterdir()):
            if link:
                with suppress(OSError):  # not every disk has hard links
                    (copy / file.name).hardlink_to(file)
                    continue
            shutil.copyfile(file, copy / file.name)


def folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def space_shortfall(needs: Sequence[tuple[Path, int]]) -> str | None:
    """Says so, if the disks cannot hold so many more bytes at each of these paths."""
    by_disk: dict[int, list[tuple[Path, int]]] = defaultdict(list)
    free = {}
    for path, size in needs:
        existing = next(folder for folder in path.absolute().parents if folder.exists())
        disk = existing.stat().st_dev
        by_disk[disk].append((path, size))
        free[disk] = shutil.disk_usage(existing).free
    for disk, places in by_disk.items():
        if (total := sum(size for _, size in places)) > free[disk]:
            return (
                f"Not enough disk space for {' and '.join(str(path) for path, _ in places)}: "
                f"{size_words(total)} are needed and {size_words(free[disk])} are free."
            )
    return None


def require_space(needs: Sequence[tuple[Path, int]]) -> None:
    if shortfall := space_shortfall(needs):
        raise MobeError(shortfall)
