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
from mobe_converters.checkpoints.mobe import FactoredCheckpoint
from mobe_converters.checkpoints.sources import open_folder, open_source
from mobe_converters.conversion import Conversion, Converted
from mobe_converters.devices import choose_device, float_dtype
from mobe_converters.evaluation.runs import CheckpointRun, OnnxRun
from mobe_converters.evaluation.scores import agreement, require_parity
from mobe_converters.files import copy_folder, folder_bytes, require_space, staged
from mobe_converters.finetune import Finetuning, require_same_tokens, tuned_bytes
from mobe_converters.onnx_export.decoder import require_exportable, write_decoder
from mobe_converters.onnx_export.packing import Packer
from mobe_converters.options import (
    DTYPES,
    MIXED_PRECISION,
    CompressOptions,
    Storage,
    TuningOptions,
    require_choice,
)
from mobe_converters.progress import SILENT, Progress
from mobe_converters.reports import Agreement, Report
from mobe_converters.work import WorkFolder
from mobe_export.outputs import StrPath, folder_output, onnx_outputs, page_output, require_apart
from mobe_runtime.decoder import Decoder
from mobe_runtime.errors import MobeError

# Of every window: rounding can upset a first token's attention sink, and its whole window with it.
_PARITY_LENGTH = 48
_QUALITY_TOKENS = 4096


def convert(
    source: StrPath,
    out: StrPath,
    *,
    reduction: float | None = None,
    precision: str | None = None,
    max_size: str | int | None = None,
    keep_checkpoint: StrPath | None = None,
    report: StrPath | None = None,
    work_dir: StrPath | None = None,
    device: str | None = None,
    force: bool = False,
    progress: Progress = SILENT,
    **options: Any,
) -> Report:
    """`compress`, then `export`, then a comparison of the result with the original.

    `reduction` and `precision` default to 0.25 and int4, or to the best that `max_size` allows.
    `options` are the other fields of `CompressOptions`. The thorough effort also fine-tunes.
    """
    storage, torch_device = Storage.of(precision, max_size), choose_device(device)
    settings = CompressOptions(reduction, **options)
    if max_size is None:
        settings = settings.with_default_reduction()
    outputs = onnx_outputs(out, force)
    kept = folder_output(keep_checkpoint, "--keep-checkpoint", force) if keep_checkpoint else None
    page = page_output(report, force) if report else None
    original = open_source(source)
    exporter = _Exporter(original, storage, torch_device, progress)
    conversion = Conversion(
        original, settings, storage, torch_device, bool(kept), analyses=bool(page), may_tune=True
    )
    work = WorkFolder(outputs[0], work_dir, conversion.fingerprint)
    needs = [(outputs[0], conversion.output_bytes), work.needs(conversion.work_bytes)]
    if kept:
        others = [original.folder, out, page, work_dir, settings.calibration, settings.bases_from]
        require_apart(kept, "--keep-checkpoint", others)
        needs.append((kept, conversion.checkpoint_bytes))
    require_space(needs)
    with work.open(), staged(outputs) as staging, ExitStack() as keeping:
        page_staging = keeping.enter_context(staged([page])) if page else None
        converted = conversion.run(work.path, progress, advise=True)
        if kept and converted.folder:
            copy = keeping.enter_context(staged([kept])) / kept.name
            copy_folder(converted.folder, copy, link=True)
        result = exporter.write(converted, staging / outputs[0].name, compare=True)
        if page and page_staging and converted.analysis:
            from mobe_export.page import write_page  # matplotlib is slow to import

            write_page(
                page_staging / page.name, original, converted.analysis, result, converted.plan
            )
    return replace(result, output=str(outputs[0]))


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

    `options` are the fields of `CompressOptions`.
    """
    settings = CompressOptions(**options).with_default_reduction()
    torch_device = choose_device(device)
    folder = folder_output(out, "--out", force)
    original = open_source(source)
    others = [original.folder, work_dir, settings.calibration, settings.bases_from]
    require_apart(folder, "--out", others)
    conversion = Conversion(
        original, settings, Storage("fp32"), torch_device, keeps_checkpoint=True
    )
    work = WorkFolder(folder, work_dir, conversion.fingerprint)
    require_space([(folder, conversion.checkpoint_bytes), work.needs(conversion.work_bytes)])
    with work.open(), staged([folder]) as staging:
        made = conversion.run(work.path, progress).checkpoint.folder
        copy_folder(made, staging / folder.name, link=True)
    checkpoint = open_folder(folder)
    return _report(original, checkpoint.parameters, folder, checkpoint.weight_bytes)


def finetune(
    source: StrPath,
    out: StrPath,
    *,
    teacher: StrPath,
    work_dir: StrPath | None = None,
    device: str | None = None,
    force: bool = False,
    progress: Progress = SILENT,
    **options: Any,
) -> Report:
    """Distils a MoBE checkpoint from its original. After a kill, the same call resumes.

    `options` are the fields of `TuningOptions`.
    """
    settings, torch_device = TuningOptions(**options), choose_device(device)
    folder = folder_output(out, "--out", force)
    student, original = open_source(source), open_source(teacher, "--teacher")
    if not isinstance(student, FactoredCheckpoint):
        raise MobeError(f"--in {source} is a plain checkpoint. `compress` it first.")
    require_apart(folder, "--out", [student.folder, original.folder, work_dir, settings.data])
    require_same_tokens(student, original)
    finetuning = Finetuning(original, settings, torch_device)
    work = WorkFolder(folder, work_dir, finetuning.fingerprint(student))
    size = tuned_bytes(student)
    require_space([(folder, size), work.needs(finetuning.disk_bytes + size)])
    with work.open(), staged([folder]) as staging:
        tuned, tuning = finetuning.run(student, work.path, progress)
        copy_folder(tuned.folder, staging / folder.name, link=tuned is not student)
    report = _report(student, tuned.parameters, folder, open_folder(folder).weight_bytes)
    return replace(report, tuning=tuning)


def export(
    source: StrPath,
    out: StrPath,
    *,
    precision: str | None = None,
    max_size: str | int | None = None,
    work_dir: StrPath | None = None,
    device: str | None = None,
    force: bool = False,
    progress: Progress = SILENT,
    **options: Any,
) -> Report:
    """Writes `out` and `out.data` from a MoBE or a plain checkpoint, and checks their logits.

    int4, the default, and `max_size` calibrate. `options` are `effort`, `calibration`, `seed` and
    `top_k`.
    """
    storage, torch_device = Storage.of(precision, max_size), choose_device(device)
    settings = CompressOptions(0, **options)
    outputs = onnx_outputs(out, force)
    checkpoint = open_source(source)
    exporter = _Exporter(checkpoint, storage, torch_device, progress)
    conversion = Conversion(checkpoint, settings, storage, torch_device)
    work = WorkFolder(outputs[0], work_dir, conversion.fingerprint)
    require_space([(outputs[0], conversion.output_bytes), work.needs(conversion.work_bytes)])
    with work.open(), staged(outputs) as staging:
        converted = conversion.run(work.path, progress)
        loses = storage.is_narrow or settings.top_k is not None
        report = exporter.write(converted, staging / outputs[0].name, compare=loses)
    return replace(report, output=str(outputs[0]))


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
    if not isinstance(checkpoint, FactoredCheckpoint):
        raise MobeError(f"--in {source} is a plain checkpoint already; `compress` makes MoBE ones.")
    require_apart(folder, "--out", [checkpoint.folder])
    require_space([(folder, plain_bytes(checkpoint, torch_dtype))])
    with staged([folder]) as staging:
        write_plain(checkpoint, staging / folder.name, torch_dtype, progress)
    plain = open_folder(folder)
    return _report(checkpoint, plain.parameters, folder, plain.weight_bytes)


def _report(source: Checkpoint, parameters: int, output: Path, size: int) -> Report:
    return Report(
        output=str(output),
        source_bytes=source.weight_bytes,
        output_bytes=size,
        original_parameters=source.original_parameters,
        parameters=parameters,
        reduction=1 - parameters / source.original_parameters,
        left_out=source.left_out,
    )


class _Exporter:
    """Making one refuses a model that could not be exported, before hours go into fitting it."""

    def __init__(
        self, source: Checkpoint, storage: Storage, device: torch.device, progress: Progress
    ) -> None:
        require_exportable(source)
        self._source, self._precision = source, storage.precision or MIXED_PRECISION
        self._device, self._progress = device, progress
        self._metadata = read_metadata(source)
        self._windows = held_out_windows(self._metadata, source.config.vocab_size, _QUALITY_TOKENS)

    def write(self, converted: Converted, path: Path, compare: bool) -> Report:
        """Checks the file against the weights that it holds; with `compare`, against the source."""
        checkpoint = converted.checkpoint
        packer = Packer(checkpoint, self._precision)
        write_decoder(checkpoint, path, packer, self._metadata, self._progress)
        decoder = Decoder(path)
        parity = self._compare(decoder, checkpoint, self._windows[:, :_PARITY_LENGTH], "Checking")
        require_parity(parity, self._precision)
        quality = None
        if compare:
            quality = self._compare(decoder, self._source, self._windows, "Measuring")
        report = _report(self._source, converted.plan.parameters, path, folder_bytes(path.parent))
        measured = replace(report, parity=parity, quality=quality, tuning=converted.tuning)
        return replace(measured, precision=self._precision)

    def _compare(
        self, decoder: Decoder, checkpoint: Checkpoint, windows: torch.Tensor, stage: str
    ) -> Agreement:
        reference = CheckpointRun(checkpoint, windows, self._device, stage, self._progress)
        return agreement(OnnxRun(decoder, windows), reference, windows, SILENT)
