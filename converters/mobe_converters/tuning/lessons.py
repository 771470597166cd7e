"""The text to tune on, with the teacher's last hidden states. Its logits follow from those."""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from mobe_converters.calibration.windows import WINDOW, sampled_windows
from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.metadata import read_metadata
from mobe_converters.files import write_tensors
from mobe_converters.onnx_export.decoder import require_exportable
from mobe_converters.options import MOST_TUNING_TEXT, TUNING_TOKENS, TuningOptions
from mobe_converters.progress import Progress
from mobe_converters.tuning.network import Network
from mobe_converters.tuning.writing import openings, write_text, writer
from mobe_runtime.errors import MobeError

_CHUNK = 128  # windows that are written together, and make a point to resume from
_READ_TOGETHER = 16
_VALIDATION_WINDOWS = 16
_VALIDATION_SHARE = 0.2  # of a short text
_STORED = torch.bfloat16

Chunks = dict[int, torch.Tensor]


class Text:
    """Making one reads the text and checks it. Its first windows are for validation."""

    def __init__(self, teacher: Checkpoint, options: TuningOptions) -> None:
        metadata, vocabulary = read_metadata(teacher), teacher.config.vocab_size
        self.is_written, self.seed = options.data is None, options.seed
        length, epochs = min(WINDOW, metadata.context_length), options.epochs or 1
        wanted = MOST_TUNING_TEXT
        if options.tokens or self.is_written or not options.epochs:
            wanted = min(wanted, (options.tokens or TUNING_TOKENS) // epochs)
        training = max(1, wanted // length)
        count = training + min(_VALIDATION_WINDOWS, math.ceil(training * _VALIDATION_SHARE))
        if self.is_written:
            require_exportable(teacher)
            windows = openings(metadata, vocabulary, count, length, self.seed)
        else:
            tokens = count * length
            windows = sampled_windows(
                options.data, metadata, vocabulary, tokens, self.seed, "--data"
            )
        if len(windows) == 1:
            windows = windows[:, : windows.shape[1] // 2 * 2].view(2, -1)
        # A long document would otherwise be all of the validation text.
        generator = torch.Generator().manual_seed(self.seed)
        self.windows = windows[torch.randperm(len(windows), generator=generator)]
        most = math.ceil(len(windows) * _VALIDATION_SHARE)
        self.validation = range(min(count - training, most))
        self.training = range(len(self.validation), len(windows))
        visits = len(self.training) * epochs
        if options.tokens and not options.epochs:
            visits = max(1, options.tokens // windows.shape[1])
        passes = [
            torch.randperm(len(self.training), generator=generator)
            for _ in range(math.ceil(visits / len(self.training)))
        ]
        self.order: list[int] = (torch.cat(passes)[:visits] + self.training.start).tolist()
        self.disk_bytes = windows.numel() * (teacher.geometry.hidden * _STORED.itemsize + 8)
        self.disk_bytes += int(1.1 * teacher.parameters) if self.is_written else 0


class Lessons:
    def __init__(self, text: Text, teacher: Network, folder: Path) -> None:
        self.text, self._teacher, self._folder = text, teacher, folder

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
