"""The text to tune on, with the teacher's last hidden states. Its logits follow from those."""

import zlib
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.files import write_tensors
from mobe_converters.progress import Progress
from mobe_converters.tuning.network import Network
from mobe_converters.tuning.text import Text
from mobe_converters.tuning.writing import write_text, writer
from mobe_runtime.errors import MobeError

_CHUNK = 128  # windows that are written together, and make a point to resume from
_READ_TOGETHER = 16
_STORED = torch.bfloat16

Chunks = dict[int, torch.Tensor]


class Lessons:
    def __init__(self, text: Text, teacher: Network, folder: Path) -> None:
        self.text, self._teacher, self._folder = text, teacher, folder

    @staticmethod
    def disk_bytes(text: Text, teacher: Checkpoint) -> int:
        each_token = teacher.geometry.hidden * _STORED.itemsize + text.windows.itemsize
        int8_writer = int(1.1 * teacher.parameters) if text.is_written else 0
        return text.windows.numel() * each_token + int8_writer

    def _path(self, field: str, chunk: int) -> Path:
        return self._folder / f"{field}-{chunk}.safetensors"

    def _save(self, field: str, chunk: int, tensor: torch.Tensor) -> None:
        write_tensors(self._path(field, chunk), {field: tensor})

    def prepare(self, progress: Progress) -> None:
        """Resumes from the chunks that the folder holds."""
        chunks = dict(enumerate(self.text.windows.split(_CHUNK)))
        if self.text.is_written:
            self._write(self._waiting("tokens", chunks, "Writing text", progress), progress)
        for number, windows in self._waiting("states", chunks, "Teaching", progress).items():
            if self.text.is_written:
                windows = load_file(self._path("tokens", number))["tokens"]
            else:
                self._save("tokens", number, windows)
            states = self._read(windows, progress)
            if not all(bound.isfinite() for bound in states.aminmax()):
                raise MobeError("The teacher's numbers overflow. Check its weights.")
            self._save("states", number, states.to(_STORED))
        self._teacher.release_layers()

    def _waiting(self, field: str, chunks: Chunks, stage: str, progress: Progress) -> Chunks:
        waiting = {i: chunk for i, chunk in chunks.items() if not self._path(field, i).exists()}
        total = self.text.windows.numel()
        progress.start(stage, total, total - sum(chunk.numel() for chunk in waiting.values()))
        return waiting

    def _write(self, chunks: Chunks, progress: Progress) -> None:
        if not chunks:
            return
        with writer(self._teacher.checkpoint, self._folder / "writer") as decoder:
            for number, windows in chunks.items():
                seed = zlib.crc32(str(number).encode(), self.text.seed)
                self._save("tokens", number, write_text(decoder, windows, seed, progress))

    def _read(self, windows: torch.Tensor, progress: Progress) -> torch.Tensor:
        states = []
        for batch in windows.split(_READ_TOGETHER):
            states.append(self._teacher.states(batch).cpu())
            progress.advance(batch.numel())
        return torch.cat(states)

    def _field(self, name: str, window: int) -> torch.Tensor:
        with safe_open(self._path(name, window // _CHUNK), "pt") as file:
            field: torch.Tensor = file.get_slice(name)[window % _CHUNK]
        return field

    def tokens(self, windows: Sequence[int]) -> torch.Tensor:
        return torch.stack([self._field("tokens", window) for window in windows])

    def logits(self, window: int) -> torch.Tensor:
        return self._teacher.logits(self._field("states", window))
