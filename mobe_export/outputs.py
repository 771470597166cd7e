"""Checks on where a command will write, made before any work."""

import os
from collections.abc import Sequence
from pathlib import Path

from mobe_converters.checkpoints.names import CONFIG_FILE
from mobe_runtime.contract import data_path
from mobe_runtime.errors import MobeError

StrPath = str | os.PathLike[str]


def _refuse_existing(path: Path, option: str, force: bool) -> None:
    if not force:
        raise MobeError(f"{path} already exists. Pass --force to replace it, or change {option}.")


def _file_output(out: StrPath, option: str, force: bool, suffixes: Sequence[str]) -> Path:
    path = Path(out).expanduser().absolute()
    if path.suffix.lower() not in suffixes:
        raise MobeError(f"{option} must name a file that ends in {suffixes[0]}, not {out}.")
    if path.is_dir():
        raise MobeError(f"{option}: {path} is a folder.")
    if os.path.lexists(path):
        _refuse_existing(path, option, force)
    return path


def onnx_outputs(out: StrPath, force: bool) -> list[Path]:
    """The model and its data file."""
    model = _file_output(out, "--out", force, [".onnx"])
    return [model, _file_output(data_path(model), "--out", force, [".data"])]


def page_output(out: StrPath, force: bool) -> Path:
    return _file_output(out, "--report", force, [".html", ".htm"])


def folder_output(out: StrPath, option: str, force: bool) -> Path:
    """Even --force replaces only a checkpoint: a slip must not erase a folder of other things."""
    folder = Path(out).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise MobeError(f"{option}: {folder} is a file, and the output is a folder.")
    if folder.exists() and (entries := list(folder.iterdir())):
        is_checkpoint = (folder / CONFIG_FILE).is_file() and any(folder.glob("*.safetensors"))
        if not is_checkpoint or any(entry.is_dir() for entry in entries):
            raise MobeError(
                f"{option}: {folder} already exists and holds more than a checkpoint, so it "
                "will not be replaced, even with --force."
            )
        _refuse_existing(folder, option, force)
    return folder


def require_apart(folder: Path, option: str, others: Sequence[StrPath | None]) -> None:
    """The folder is replaced whole, so nothing else that the command needs may be in it."""
    for other in (Path.cwd(), *others):
        if other is not None and Path(other).expanduser().resolve().is_relative_to(folder):
            raise MobeError(f"{option} {folder} would replace {other}. Choose another folder.")
