"""The text to tune on, with the teacher's last hidden states. Its logits follow from those."""

import zlib
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open

from mobe_converters.checkpoints.architecture import Architecture
from mobe_converters.files import write_tensors
from mobe_converters.progress import SILENT, Progress
from mobe_converters.team import Team
from mobe_converters.tuning.network import Network
from mobe_converters.tuning.text import Text
from mobe_converters.tuning.writing import write_text, writer
from mobe_runtime.errors import MobeError

_CHUNK = 128  # windows that are written together, and make a point to resume from
_READ_TOGETHER = 16
_STORED = torch.bfloat16


class Lessons:
    def __init__(self, text: Text, teacher: Network, folder: Path) -> None:
        self.text, self._teacher, self._folder = text, teacher, folder

    @staticmethod
    def disk_bytes(teacher: Architecture, tokens: int, is_written: bool) -> int:
        each_token = teacher.geometry.hidden * _STORED.itemsize + torch.long.itemsize
        int8_writer = int(1.1 * teacher.parameters) if is_written else 0
        return tokens * each_token + int8_writer

    def _path(self, chunk: int) -> Path:
        return self._folder / f"lessons-{chunk}.safetensors"

    def _save(self, chunk: int, tokens: torch.Tensor, states: torch.Tensor) -> None:
        if not all(bound.isfinite() for bound in states.aminmax()):
            raise MobeError("The teacher's numbers overflow. Check its weights.")
        write_tensors(self._path(chunk), {"tokens": tokens, "states": states.to(_STORED)})

    def prepare(self, team: Team, progress: Progress) -> None:
        """Resumes from the chunks that the folder holds. Writing takes all of one CPU's cores."""
        every = [*enumerate(self.text.windows.split(_CHUNK))]
        chunks = every * team.leads if self.text.is_written else team.share(every)
        waiting = {number: chunk for number, chunk in chunks if not self._path(number).exists()}
        total = sum(chunk.numel() for _, chunk in chunks)
        left = sum(map(torch.numel, waiting.values()))
        progress.start("Writing text" if self.text.is_written else "Teaching", total, total - left)
        if not self.text.is_written:
            for number, windows in waiting.items():
                self._save(number, windows, self._read(windows, progress))
        elif waiting:
            self._write(waiting, progress)
        self._teacher.release_layers()
        team.wait()

    def _write(self, chunks: dict[int, torch.Tensor], progress: Progress) -> None:
        """The writer's own states serve for training. Validation gets the unrounded teacher's."""
        teacher, text = self._teacher, self.text
        with writer(teacher.checkpoint, text.metadata, self._folder / "writer") as decoder:
            for number, openings in chunks.items():
                seed = zlib.crc32(str(number).encode(), text.seed)
                windows, states = write_text(decoder, teacher.logits, openings, seed, progress)
                if number == 0:
                    states[text.validation] = self._read(windows[text.validation], SILENT).float()
                    teacher.release_layers()
                self._save(number, windows, states)

    def _read(self, windows: torch.Tensor, progress: Progress) -> torch.Tensor:
        states = []
        for batch in windows.split(_READ_TOGETHER):
            states.append(self._teacher.states(batch).cpu())
            progress.advance(batch.numel())
        return torch.cat(states)

    def _field(self, name: str, window: int) -> torch.Tensor:
        with safe_open(self._path(window // _CHUNK), "pt") as file:
            field: torch.Tensor = file.get_slice(name)[window % _CHUNK]
        return field

    def tokens(self, windows: Sequence[int]) -> torch.Tensor:
        return torch.stack([self._field("tokens", window) for window in windows])

    def logits(self, window: int) -> torch.Tensor:
        return self._teacher.logits(self._field("states", window))
