"""Checks on where a command will write, made before any work."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from mobe_converters.checkpoints.names import CONFIG_FILE
from mobe_runtime.contract import data_path
from mobe_runtime.errors import MobeError

StrPath = str | os.PathLike[str]
CHECKSUMS = "SHA256SUMS"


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


def _folder_output(
    out: StrPath, option: str, force: bool, kind: str, is_of_kind: Callable[[Path], bool]
) -> Path:
    """Even --force replaces only its own kind: a slip must not erase a folder of other things."""
    folder = Path(out).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise MobeError(f"{option}: {folder} is a file, and the output is a folder.")
    if folder.exists() and any(folder.iterdir()):
        if not is_of_kind(folder):
            raise MobeError(
                f"{option}: {folder} already exists and holds more than a {kind}, so it "
                "will not be replaced, even with --force."
            )
        _refuse_existing(folder, option, force)
    return folder


def _is_checkpoint(folder: Path) -> bool:
    has_weights = (folder / CONFIG_FILE).is_file() and any(folder.glob("*.safetensors"))
    return has_weights and not any(map(Path.is_dir, folder.iterdir()))


def _is_bundle(folder: Path) -> bool:
    sums = folder / CHECKSUMS
    if not sums.is_file() or not (folder / "mobe_runtime").is_dir():
        return False
    lines = sums.read_text("utf-8", errors="replace").splitlines()
    listed = {sums, *(folder / line.partition("  ")[2] for line in lines)}
    return all(f in listed or f.suffix == ".pyc" for f in folder.rglob("*") if not f.is_dir())


def folder_output(out: StrPath, option: str, force: bool) -> Path:
    return _folder_output(out, option, force, "checkpoint", _is_checkpoint)


def bundle_output(out: StrPath, force: bool) -> Path:
    return _folder_output(out, "--out", force, "bundle", _is_bundle)


def require_apart(folder: Path, option: str, others: Sequence[StrPath | None]) -> None:
    """The folder is replaced whole, so nothing else that the command needs may be in it."""
    for other in (Path.cwd(), *others):
        if other is not None and Path(other).expanduser().resolve().is_relative_to(folder):
            raise MobeError(f"{option} {folder} would replace {other}. Choose another folder.")
