"""All that calibration tells of a checkpoint, a layer at a time."""

from dataclasses import asdict
from pathlib import Path

import torch

from mobe_converters.calibration.gather import Traces
from mobe_converters.calibration.windows import sampled_windows
from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.linears import Linear
from mobe_converters.checkpoints.metadata import read_metadata
from mobe_converters.devices import fast_dtype
from mobe_converters.factoring.layer import ExpertLayer
from mobe_converters.factoring.metric import LinearMetric, hidden_covariance
from mobe_converters.files import writing
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.layerwise import LayerwiseModel
from mobe_converters.options import EFFORTS, NO_CALIBRATION, CompressOptions
from mobe_converters.progress import Progress
from mobe_converters.work import fingerprint


class Calibration:
    """Making one reads the text and checks it, and writes nothing."""

    def __init__(
        self, source: Checkpoint, options: CompressOptions, device: torch.device, needed: bool
    ) -> None:
        self.source, self.options, self.device = source, options, device
        self.effort, self.dtype = EFFORTS[options.effort], fast_dtype(device)
        metadata = read_metadata(source)
        self._windows = torch.empty(0, 0, dtype=torch.long)
        if needed and options.calibration != NO_CALIBRATION:
            self._windows = sampled_windows(
                options.calibration,
                metadata,
                source.config.vocab_size,
                self.effort.tokens,
                options.seed,
            )
        self.tokens = self._windows.numel()

    def fingerprint(self, *settings: object) -> str:
        """Changes with anything that could change the result."""
        settings += (asdict(self.options), asdict(self.effort), self.device.type, self.dtype)
        return fingerprint(self._windows, self.source.stamps(), *settings)

    @property
    def disk_bytes(self) -> int:
        return Traces.disk_bytes(self.source, self.tokens)

    def gather(self, work: Path, progress: Progress) -> "Statistics":
        """Resumes from what `work` holds."""
        folder = work / "states"
        if not folder.exists():
            self.source.require_finite(progress)
            with writing(work):
                folder.mkdir()
        if self.tokens:
            progress.note(f"Calibrating on {self.tokens:,} tokens, on {self.device}.")
            model = LayerwiseModel(self.source, self.device, self.dtype)
            Traces(folder).gather(model, self._windows, self.options.seed, progress)
        return Statistics(self, folder)


class Statistics:
    def __init__(self, calibration: Calibration, folder: Path) -> None:
        self.calibration, self.source, self.folder = calibration, calibration.source, folder
        self._traces = Traces(folder)

    def experts(self, layer: int) -> ExpertLayer:
        source, calibration = self.source, self.calibration
        matrices = {
            name: source.dense_experts(layer, name).to(calibration.device) for name in PROJECTIONS
        }
        trace = self._traces.trace(layer, calibration.device) if calibration.tokens else None
        return ExpertLayer(
            source.geometry, matrices, trace, calibration.dtype, source.gating(layer)
        )

    def hidden_covariance(self, layer: int, projection: str) -> torch.Tensor:
        return hidden_covariance(self._traces.trace(layer, self.calibration.device), projection)

    def metric(self, linear: Linear) -> LinearMetric | None:
        calibration = self.calibration
        return self._traces.metric(linear, calibration.device) if calibration.tokens else None

    def discard(self, layer: int) -> None:
        self._traces.discard(layer)
