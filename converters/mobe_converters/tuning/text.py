"""The windows to tune on, and their order."""

import math

import torch

from mobe_converters.calibration.windows import WINDOW, sampled_windows
from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.metadata import read_metadata
from mobe_converters.options import MOST_TUNING_TEXT, TUNING_TOKENS, TuningOptions
from mobe_converters.tuning.writing import openings

_VALIDATION_WINDOWS = 16
_VALIDATION_SHARE = 0.2  # of a short text


class Text:
    """Making one reads the text and checks it. Its first windows are for validation."""

    def __init__(self, teacher: Checkpoint, options: TuningOptions) -> None:
        metadata = self.metadata = read_metadata(teacher)
        vocabulary = teacher.config.vocab_size
        self.is_written, self.seed = options.data is None, options.seed
        length, epochs = min(WINDOW, metadata.context_length), options.epochs or 1
        wanted = MOST_TUNING_TEXT
        if options.tokens or self.is_written or not options.epochs:
            wanted = min(wanted, (options.tokens or TUNING_TOKENS) // epochs)
        training = max(1, wanted // length)
        count = training + min(_VALIDATION_WINDOWS, math.ceil(training * _VALIDATION_SHARE))
        if self.is_written:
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
