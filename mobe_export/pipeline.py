"""The commands as functions. Each checks all it can first, and publishes its output last."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mobe_converters.calibration.windows import held_out_windows
from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.expand import plain_bytes, write_plain
from mobe_converters.checkpoints.metadata import read_metadata
from mobe_converters.checkpoints.mobe import MobeCheckpoint
from mobe_converters.checkpoints.sources import open_folder, open_source
from mobe_converters.compress import Compression
from mobe_converters.devices import choose_device, float_dtype
from mobe_converters.evaluation.runs import CheckpointRun, OnnxRun
from mobe_converters.evaluation.scores import agreement, require_parity
from mobe_converters.files import folder_bytes, link_folder, require_space, staged
from mobe_converters.onnx_export.decoder import require_exportable, write_decoder
from mobe_converters.onnx_export.packing import bytes_per_weight
from mobe_converters.options import (
    DEFAULT_PRECISION,
    DTYPES,
    PRECISIONS,
    CompressOptions,
    require_choice,
)
from mobe_converters.progress import SILENT, Progress
from mobe_converters.reports import Agreement, Report
from mobe_converters.work import WorkFolder
from mobe_export.outputs import StrPath, folder_output, onnx_outputs, require_apart
from mobe_runtime.decoder import Decoder
from mobe_runtime.errors import MobeError

# Of every window: rounding can upset a first token's attention sink, and its whole window with it.
_PARITY_LENGTH = 48
_QUALITY_TOKENS = 4096


def convert(
    source: StrPath,
    out: StrPath,
    *,
    precision: str = DEFAULT_PRECISION,
    keep_checkpoint: StrPath | None = None,
    work_dir: StrPath | None = None,
    device: str | None = None,
    force: bool = False,
    progress: Progress = SILENT,
    **options: Any,
) -> Report:
    """`compress`, then `export`, then a comparison of the result with the original.

    `options` are `reduction`, `effort`, `calibration` and `seed`.
    """
    settings, torch_device = CompressOptions(**options), choose_device(device)
    require_choice("--precision", precision, PRECISIONS)
    outputs = onnx_outputs(out, force)
    kept = folder_output(keep_checkpoint, "--keep-checkpoint", force) if keep_checkpoint else None
    original = open_source(source)
    exporter = _Exporter(original, precision, torch_device, progress)
    compression = Compression(original, settings, torch_device)
    work = WorkFolder(outputs[0], work_dir, compression.fingerprint)
    compresses = settings.reduction or kept
    needs = [(outputs[0], exporter.output_bytes(settings.reduction))]
    if compresses:
        needs.append(work.needs(compression.work_bytes))
    if kept:
        others = [original.folder, out, work_dir, settings.calibration]
        require_apart(kept, "--keep-checkpoint", others)
        needs.append((kept, compression.checkpoint_bytes))
    require_space(needs)
    with work.open(), staged(outputs) as staging, ExitStack() as keeping:
        checkpoint = open_folder(compression.run(work.path, progress)) if compresses else original
        if kept:
            link_folder(checkpoint.folder, keeping.enter_context(staged([kept])) / kept.name)
        parity, quality = exporter.write(checkpoint, staging / outputs[0].name, against=original)
        report = _report(original, checkpoint, outputs[0], folder_bytes(staging))
    return replace(report, precision=precision, parity=parity, quality=quality)


def compress(
    source: StrPath,
    out: StrPath,
    *,
    work_dir: StrPath | None = None,
    device: str | None = None,
    force: bool = False,
    progress: Progress = SILENT,
    **options: Any,
) -> Report:
    """Writes a MoBE checkpoint. After a kill, the same call resumes.

    `options` are `reduction`, `effort`, `calibration` and `seed`.
    """
    settings, torch_device = CompressOptions(**options), choose_device(device)
    folder = folder_output(out, "--out", force)
    original = open_source(source)
    require_apart(folder, "--out", [original.folder, work_dir, settings.calibration])
    compression = Compression(original, settings, torch_device)
    work = WorkFolder(folder, work_dir, compression.fingerprint)
    require_space([(folder, compression.checkpoint_bytes), work.needs(compression.work_bytes)])
    with work.open(), staged([folder]) as staging:
        link_folder(compression.run(work.path, progress), staging / folder.name)
    checkpoint = open_folder(folder)
    return _report(original, checkpoint, folder, checkpoint.weight_bytes)


def export(
    source: StrPath,
    out: StrPath,
    *,
    precision: str = DEFAULT_PRECISION,
    device: str | None = None,
    force: bool = False,
    progress: Progress = SILENT,
) -> Report:
    """Writes `out` and `out.data` from a MoBE or a plain checkpoint, and checks their logits."""
    torch_device = choose_device(device)
    require_choice("--precision", precision, PRECISIONS)
    outputs = onnx_outputs(out, force)
    checkpoint = open_source(source)
    exporter = _Exporter(checkpoint, precision, torch_device, progress)
    require_space([(outputs[0], exporter.output_bytes(reduction=0))])
    with staged(outputs) as staging:
        parity, _ = exporter.write(checkpoint, staging / outputs[0].name)
        report = _report(checkpoint, checkpoint, outputs[0], folder_bytes(staging))
    return replace(report, precision=precision, parity=parity)


def expand(
    source: StrPath,
    out: StrPath,
    *,
    dtype: str | None = None,
    force: bool = False,
    progress: Progress = SILENT,
) -> Report:
    """Writes the family's plain checkpoint. With no `dtype`, no weight is rounded."""
    if dtype is not None:
        require_choice("--dtype", dtype, DTYPES)
    torch_dtype = float_dtype(dtype) if dtype else None
    folder = folder_output(out, "--out", force)
    checkpoint = open_source(source)
    if not isinstance(checkpoint, MobeCheckpoint):
        raise MobeError(f"--in {source} is a plain checkpoint already; `compress` makes MoBE ones.")
    require_apart(folder, "--out", [checkpoint.folder])
    require_space([(folder, plain_bytes(checkpoint, torch_dtype))])
    with staged([folder]) as staging:
        write_plain(checkpoint, staging / folder.name, torch_dtype, progress)
    plain = open_folder(folder)
    return _report(checkpoint, plain, folder, plain.weight_bytes)


def _report(source: Checkpoint, result: Checkpoint, output: Path, size: int) -> Report:
    return Report(
        output=str(output),
        source_bytes=source.weight_bytes,
        output_bytes=size,
        original_parameters=result.original_parameters,
        parameters=result.parameters,
        reduction=1 - result.parameters / result.original_parameters,
    )


class _Exporter:
    """Making one refuses a model that could not be exported, before hours go into fitting it."""

    def __init__(
        self, source: Checkpoint, precision: str, device: torch.device, progress: Progress
    ) -> None:
        require_exportable(source)
        self._parameters = source.parameters
        self._precision, self._device, self._progress = precision, device, progress
        self._metadata = read_metadata(source)
        self._windows = held_out_windows(self._metadata, source.config.vocab_size, _QUALITY_TOKENS)

    def output_bytes(self, reduction: float) -> int:
        return int(self._parameters * (1 - reduction) * bytes_per_weight(self._precision))

    def write(
        self, checkpoint: Checkpoint, path: Path, against: Checkpoint | None = None
    ) -> tuple[Agreement, Agreement | None]:
        """Gives the file's agreement with `checkpoint`, and with `against`."""
        write_decoder(checkpoint, path, self._precision, self._metadata, self._progress)
        decoder = Decoder(path)
        parity = self._compare(decoder, checkpoint, self._windows[:, :_PARITY_LENGTH], "Checking")
        require_parity(parity, self._precision)
        if against is None:
            return parity, None
        return parity, self._compare(decoder, against, self._windows, "Measuring")

    def _compare(
        self, decoder: Decoder, checkpoint: Checkpoint, windows: torch.Tensor, stage: str
    ) -> Agreement:
        reference = CheckpointRun(checkpoint, windows, self._device, stage, self._progress)
        return agreement(OnnxRun(decoder, windows), reference, windows, SILENT)
