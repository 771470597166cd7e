"""Fits the planned factors, and writes them as a MoBE checkpoint."""

import zlib
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path

import torch

from mobe_converters.calibration.statistics import Calibration
from mobe_converters.checkpoints.mobe import MobeWriter, matrix_name
from mobe_converters.checkpoints.sources import source_record
from mobe_converters.factoring.factors import Factors, FactorShape
from mobe_converters.factoring.layer import ExpertLayer
from mobe_converters.files import writing
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.progress import Progress


class Compression:
    def __init__(
        self, calibration: Calibration, shapes: Mapping[str, FactorShape], folder: Path
    ) -> None:
        self._calibration, self._shapes, self.folder = calibration, shapes, folder
        with writing(folder):
            folder.mkdir(exist_ok=True)
        self.writer = MobeWriter(calibration.source, folder)

    def _shapes_of(self, layer: int) -> dict[str, FactorShape]:
        names = {projection: matrix_name(layer, projection) for projection in PROJECTIONS}
        return {key: self._shapes[name] for key, name in names.items() if name in self._shapes}

    def steps(self, layer: int) -> int:
        return len(self._shapes_of(layer)) * self._calibration.effort.steps

    def write_layer(
        self, layer: int, experts: Callable[[], ExpertLayer], progress: Progress
    ) -> None:
        calibration = self._calibration
        factored: dict[str, Factors] = {}
        errors = dict.fromkeys(PROJECTIONS, "whole")
        for name, shape in self._shapes_of(layer).items():
            # Its own stream for each matrix, so that a resumed run draws the same numbers.
            seed = zlib.crc32(f"{layer} {name}".encode(), calibration.options.seed)
            generator = torch.Generator().manual_seed(seed)
            steps, dtype = calibration.effort.steps, calibration.source.dtype
            fit = experts().problem(name).fit(shape, steps, generator, dtype, progress.advance)
            factored[name], errors[name] = fit.factors, f"{fit.relative_error:.2%}"
        if self._shapes and layer in calibration.source.moe_layers:
            listed = "  ".join(f"{name} {error:>6}" for name, error in errors.items())
            progress.note(f"Layer {layer:>2} error:  {listed}")
        self.writer.write_layer(layer, factored)

    def finish(self) -> None:
        calibration = self._calibration
        text = calibration.options.calibration
        if text is not None and Path(text).expanduser().exists():
            text = Path(text).name  # checkpoints get shared; paths should not
        record = {
            "source": source_record(calibration.source.folder),
            "options": vars(calibration.options) | {"calibration": text or "built-in"},
            "calibration_tokens": calibration.tokens,
            "mobe_export": version("mobe-export"),
        }
        self.writer.finish(self._shapes, record)
