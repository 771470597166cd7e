"""Writes an ONNX file, checks it, and reports on it."""

from dataclasses import replace
from pathlib import Path

import torch

from mobe_converters.calibration.windows import held_out_windows
from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.metadata import read_metadata
from mobe_converters.conversion import Converted
from mobe_converters.evaluation.runs import CheckpointRun, onnx_run
from mobe_converters.evaluation.scores import agreement, require_parity
from mobe_converters.files import folder_bytes
from mobe_converters.onnx_export.decoder import require_exportable, write_decoder
from mobe_converters.onnx_export.packing import Packer
from mobe_converters.options import (
    MIXED_PRECISION,
    Deployment,
    Storage,
)
from mobe_converters.progress import SILENT, Progress
from mobe_converters.reports import Agreement, Report
from mobe_export.card import add_card

# Of every window: rounding can upset a first token's attention sink, and its whole window with it.
_PARITY_LENGTH = 48
_QUALITY_TOKENS = 4096


def size_report(source: Checkpoint, parameters: int, output: Path, size: int) -> Report:
    return Report(
        output=str(output),
        source_bytes=source.weight_bytes,
        output_bytes=size,
        original_parameters=source.original_parameters,
        parameters=parameters,
        reduction=1 - parameters / source.original_parameters,
        left_out=source.left_out,
    )


class Exporter:
    """Making one refuses a model that could not be exported, before hours go into fitting it."""

    def __init__(
        self,
        source: Checkpoint,
        storage: Storage,
        deployment: Deployment,
        device: torch.device,
        progress: Progress,
    ) -> None:
        require_exportable(source, deployment)
        self._deployment = deployment
        self._source, self._precision = source, storage.precision or MIXED_PRECISION
        self._device, self._progress = device, progress
        self._metadata = read_metadata(source)
        self._windows = held_out_windows(self._metadata, source.config.vocab_size, _QUALITY_TOKENS)

    def write(self, converted: Converted, path: Path, compare: bool) -> Report:
        """Checks the file against the weights that it holds; with `compare`, against the source."""
        checkpoint = converted.checkpoint
        packer = Packer(checkpoint, self._precision)
        write_decoder(
            checkpoint, path, packer, self._metadata, self._progress, deployment=self._deployment
        )
        parity = self._compare(path, checkpoint, self._windows[:, :_PARITY_LENGTH], "Checking")
        # CUDA's cache is in fp16, whatever the weights are in.
        is_halved = self._precision == "fp32" and self._deployment.target == "cuda"
        require_parity(parity, "fp16" if is_halved else self._precision)
        quality = None
        if compare:
            quality = self._compare(path, self._source, self._windows, "Measuring")
        report = replace(
            size_report(self._source, converted.plan.parameters, path, folder_bytes(path.parent)),
            precision=self._precision,
            parity=parity,
            quality=quality,
            tuning=converted.tuning,
        )
        add_card(path, self._source, report)
        return replace(report, output_bytes=folder_bytes(path.parent))  # with the card

    def _compare(
        self, path: Path, checkpoint: Checkpoint, windows: torch.Tensor, stage: str
    ) -> Agreement:
        reference = CheckpointRun(checkpoint, windows, self._device, stage, self._progress)
        return agreement(onnx_run(path, windows), reference, windows, SILENT)
