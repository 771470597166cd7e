"""The folder that lets a killed run resume."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mobe_converters.files import exclusive, writing


class WorkFolder:
    """Named by the job's fingerprint, so that no other job ever reads it."""

    def __init__(self, out: Path, parent: Path | None, fingerprint: str) -> None:
        self._owns_parent = parent is None
        self._parent = parent or out.with_name(f"{out.name}.mobe-work")
        self.path = self._parent / f"mobe-{fingerprint}"

    @contextmanager
    def open(self) -> Iterator[Path]:
        """Success removes the folder. Failure leaves whatever is worth resuming."""
        try:
            with exclusive(self.path):
                with writing(self.path):
                    self.path.mkdir(exist_ok=True)
                try:
                    yield self.path
                except BaseException:
                    if not any(file.is_file() for file in self.path.rglob("*")):
                        shutil.rmtree(self.path)
                    raise
                # Renamed first: half a work folder must never be resumed.
                shutil.rmtree(self._parent / f"{self.path.name}-done", ignore_errors=True)
                shutil.rmtree(self.path.rename(self._parent / f"{self.path.name}-done"))
            if self._owns_parent:
                shutil.rmtree(self._parent)  # with abandoned attempts at this output
        finally:
            if self._owns_parent:
                with suppress(OSError):
                    self._parent.rmdir()
