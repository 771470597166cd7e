"""All that calibration tells of a checkpoint, a layer at a time."""

from dataclasses import asdict
from functools import cached_property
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
from mobe_converters.stacks import Room
from mobe_converters.team import Team
from mobe_converters.work import fingerprint


class Calibration:
    """Making one reads the text and checks it, and writes nothing."""

    def __init__(
        self, source: Checkpoint, options: CompressOptions, team: Team, needed: bool
    ) -> None:
        self.source, self.options, self.team, self.device = source, options, team, team.device
        self.effort, self.dtype = EFFORTS[options.effort], fast_dtype(self.device)
        metadata = read_metadata(source)
        self.windows = torch.empty(0, 0, dtype=torch.long)
        if needed and options.calibration != NO_CALIBRATION:
            self.windows = sampled_windows(
                options.calibration,
                metadata,
                source.config.vocab_size,
                self.effort.tokens,
                options.seed,
            )
        self.tokens = self.windows.numel()

    def fingerprint(self, *settings: object) -> str:
        """Changes with anything that could change the result."""
        settings += (asdict(self.options), asdict(self.effort), self.device.type, self.dtype)
        return fingerprint(self.windows, self.source.stamps(), *settings)

    @property
    def disk_bytes(self) -> int:
        return Traces.disk_bytes(self.source, self.tokens)

    def gather(self, work: Path, progress: Progress) -> Statistics:
        """Resumes from what `work` holds."""
        statistics = Statistics(self, work)
        if self.team.leads:
            statistics.gather(progress)
        self.team.wait()
        return statistics


class Statistics:
    def __init__(self, calibration: Calibration, work: Path) -> None:
        self.calibration, self.source, self.folder = (
            calibration,
            calibration.source,
            work / "states",
        )
        self._traces, self.room = Traces(self.folder), Room(calibration.device, self.folder)

    @cached_property
    def _model(self) -> LayerwiseModel:
        return LayerwiseModel(self.source, self.calibration.device, self.calibration.dtype)

    def _make_folder(self) -> None:
        with writing(self.folder):
            self.folder.mkdir(exist_ok=True)

    def gather(self, progress: Progress) -> None:
        calibration = self.calibration
        # Shards that are yet to come are checked as they are read.
        if not self.folder.exists() and not self.source.shards.missing():
            self.source.require_finite(progress)
        self._make_folder()
        if calibration.tokens:
            progress.note(f"Calibrating on {calibration.tokens:,} tokens, on {calibration.device}.")
            self._traces.gather(
                self._model, calibration.windows, calibration.options.seed, progress
            )

    def gather_forward(self, layer: int | None) -> None:
        """In place of `gather`: each layer in order, and then None."""
        self._make_folder()
        if (calibration := self.calibration).tokens:
            seed = calibration.options.seed
            self._traces.gather_forward(self._model, calibration.windows, layer, seed)

    def experts(self, layer: int) -> ExpertLayer:
        source, calibration = self.source, self.calibration
        matrices = {
            name: self.room.placed(source.dense_experts(layer, name)) for name in PROJECTIONS
        }
        trace = self._traces.trace(layer, calibration.device) if calibration.tokens else None
        return ExpertLayer(
            source.geometry, matrices, trace, calibration.dtype, source.gating(layer), self.room
        )

    def hidden_covariance(self, layer: int, projection: str) -> torch.Tensor:
        return hidden_covariance(self._traces.trace(layer, self.calibration.device), projection)

    def metric(self, linear: Linear) -> LinearMetric | None:
        calibration = self.calibration
        return self._traces.metric(linear, calibration.device) if calibration.tokens else None

    def discard(self, layer: int) -> None:
        self._traces.discard(self.source, layer)
