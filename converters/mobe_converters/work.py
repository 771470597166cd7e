"""The folder that lets a killed run resume."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from os import PathLike
from pathlib import Path

import torch

from mobe_converters.files import exclusive, folder_bytes, scratch_folder, writing
from mobe_converters.team import Team


def fingerprint(tokens: torch.Tensor, *settings: object) -> str:
    digest = hashlib.sha256(tokens.numpy().tobytes())
    digest.update(json.dumps([version("mobe-export"), settings], default=str).encode())
    return digest.hexdigest()[:16]


class WorkFolder:
    """Named by the job's fingerprint, so that no other job ever reads it."""

    def __init__(self, out: Path, parent: str | PathLike[str] | None, fingerprint: str) -> None:
        self._owns_parent = parent is None
        self._parent = Path(f"{out}.mobe-work" if parent is None else parent).expanduser()
        self.path = self._parent / f"mobe-{fingerprint}"

    def needs(self, peak_bytes: int) -> tuple[Path, int]:
        """For `require_space`: a resumed run has taken part of its room already."""
        return self.path, max(0, peak_bytes - folder_bytes(self.path))

    @contextmanager
    def open(self, team: Team) -> Iterator[Path]:
        """For the leader. Success removes the folder. Failure leaves whatever is worth resuming."""
        try:
            with exclusive(self.path):
                with writing(self.path):
                    self.path.mkdir(exist_ok=True)
                try:
                    yield team.meet(self.path)
                except BaseException:
                    if not any(file.is_file() for file in self.path.rglob("*")):
                        shutil.rmtree(self.path)
                    raise
                # Renamed first: half a work folder must never be resumed.
                with scratch_folder(self._parent / f"{self.path.name}-done") as discarded:
                    self.path.rename(discarded / self.path.name)
            if self._owns_parent:
                shutil.rmtree(self._parent)  # with abandoned attempts at this output
        finally:
            if self._owns_parent:
                with suppress(OSError):
                    self._parent.rmdir()
