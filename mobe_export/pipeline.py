"""The commands as functions. Each checks all it can first, and publishes its output last."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mobe_converters.checkpoints.expand import plain_bytes, write_plain
from mobe_converters.checkpoints.mobe import FactoredCheckpoint
from mobe_converters.checkpoints.sources import open_folder, open_outline, open_source
from mobe_converters.conversion import Conversion
from mobe_converters.devices import float_dtype
from mobe_converters.files import copy_folder, require_space, staged
from mobe_converters.finetune import Finetuning, require_same_tokens, tuned_bytes
from mobe_converters.fitter import open_donor
from mobe_converters.job import Job
from mobe_converters.needs import Needs, Places
from mobe_converters.onnx_export.decoder import require_exportable
from mobe_converters.options import (
    DTYPES,
    CompressOptions,
    Deployment,
    Storage,
    TuningOptions,
    require_choice,
)
from mobe_converters.progress import SILENT, Progress
from mobe_converters.reports import Estimate, Report
from mobe_converters.team import Team
from mobe_converters.work import WorkFolder
from mobe_export.exporter import Exporter, size_report
from mobe_export.outputs import StrPath, folder_output, onnx_outputs, page_output, require_apart
from mobe_runtime.errors import MobeError


def convert(
    source: StrPath,
    out: StrPath,
    *,
    reduction: float | None = None,
    precision: str | None = None,
    max_size: str | int | None = None,
    target: str = Deployment.target,
    stages: int = Deployment.stages,
    keep_checkpoint: StrPath | None = None,
    report: StrPath | None = None,
    single_pass: bool = False,
    work_dir: StrPath | None = None,
    device: str | None = None,
    distributed: bool = False,
    force: bool = False,
    progress: Progress = SILENT,
    **options: Any,
) -> Report:
    """`compress`, then `export`, then a comparison of the result with the original.

    `reduction` and `precision` default to 0.25 and int4, or to the best that `max_size` allows.
    `options` are the other fields of `CompressOptions`. The thorough effort also fine-tunes.
    """
    storage, settings = _conversion_options(reduction, precision, max_size, options)
    team = Team.join(device, distributed)
    outputs = onnx_outputs(out, force)
    kept = folder_output(keep_checkpoint, "--keep-checkpoint", force) if keep_checkpoint else None
    page = page_output(report, force) if report else None
    original = open_source(source)
    exporter = Exporter(original, storage, Deployment(target, stages), team.device, progress)
    wishes = _wishes(keep_checkpoint, report, single_pass)
    conversion = Conversion(original, settings, storage, team, **wishes)
    work = WorkFolder(outputs[0], work_dir, conversion.fingerprint)
    if kept:
        others = [original.folder, out, page, work_dir, settings.calibration, settings.bases_from]
        require_apart(kept, "--keep-checkpoint", others)
    if not team.leads:
        return _assist(conversion.run, work, team, progress)
    _announce(conversion, work, progress, model=outputs[0], checkpoint=kept)
    with work.open(team), staged(outputs) as staging, ExitStack() as keeping:
        page_staging = keeping.enter_context(staged([page])) if page else None
        converted = conversion.run(work.path, progress, advise=True)
        if kept and converted.folder:
            copy = keeping.enter_context(staged([kept])) / kept.name
            copy_folder(converted.folder, copy, link=True)
        result = exporter.write(converted, staging / outputs[0].name, compare=not single_pass)
        if page and page_staging and converted.analysis:
            from mobe_export.page import write_page  # matplotlib is slow to import

            write_page(
                page_staging / page.name, original, converted.analysis, result, converted.plan
            )
    return team.from_leader(replace(result, output=str(outputs[0])))


def estimate(
    source: StrPath,
    out: StrPath,
    *,
    reduction: float | None = None,
    precision: str | None = None,
    max_size: str | int | None = None,
    target: str = Deployment.target,
    stages: int = Deployment.stages,
    keep_checkpoint: StrPath | None = None,
    report: StrPath | None = None,
    single_pass: bool = False,
    work_dir: StrPath | None = None,
    device: str | None = None,
    **options: Any,
) -> Estimate:
    """What `convert` would need, from the model's config and shard index. It reads no weights."""
    storage, settings = _conversion_options(reduction, precision, max_size, options)
    outline, model = open_outline(source), onnx_outputs(out, force=True)[0]
    require_exportable(outline, Deployment(target, stages))
    donor = open_donor(settings.bases_from, outline).factor_shapes if settings.bases_from else None
    job = Job(outline, settings, storage, donor, **_wishes(keep_checkpoint, report, single_pass))
    kept = Path(keep_checkpoint).expanduser() if keep_checkpoint else None
    places = Places(WorkFolder(model, work_dir, fingerprint="*"), model, kept)
    return Needs(job, outline, job.tokens, Team.join(device, False)).estimate(places)


def _conversion_options(
    reduction: float | None, precision: str | None, max_size: str | int | None, rest: dict[str, Any]
) -> tuple[Storage, CompressOptions]:
    storage, settings = Storage.of(precision, max_size), CompressOptions(reduction, **rest)
    return storage, settings.with_default_reduction() if max_size is None else settings


def _wishes(kept: StrPath | None, report: StrPath | None, single_pass: bool) -> dict[str, bool]:
    return {
        "keeps_checkpoint": bool(kept),
        "analyses": bool(report),
        "may_tune": True,
        "single_pass": single_pass,
    }


def _announce(
    conversion: Conversion,
    work: WorkFolder,
    progress: Progress,
    model: Path | None = None,
    checkpoint: Path | None = None,
) -> None:
    """Says what the conversion needs, and refuses it if the machine lacks that."""
    needs = conversion.needs.estimate(Places(work, model, checkpoint))
    for line in needs.describe().splitlines():
        progress.note(line)
    if needs.shortfalls:
        raise MobeError(" ".join(needs.shortfalls))


def _assist(
    run: Callable[[Path, Progress], object], work: WorkFolder, team: Team, progress: Progress
) -> Report:
    """For a rank that does not lead: its share of the work, and then the leader's report."""
    run(team.meet(work.path), progress)
    return team.from_leader()


def compress(
    source: StrPath,
    out: StrPath,
    *,
    single_pass: bool = False,
    work_dir: StrPath | None = None,
    device: str | None = None,
    distributed: bool = False,
    force: bool = False,
    progress: Progress = SILENT,
    **options: Any,
) -> Report:
    """Writes a MoBE checkpoint. After a kill, the same call resumes.

    `options` are the fields of `CompressOptions`.
    """
    settings = CompressOptions(**options).with_default_reduction()
    team = Team.join(device, distributed)
    folder = folder_output(out, "--out", force)
    original = open_source(source)
    others = [original.folder, work_dir, settings.calibration, settings.bases_from]
    require_apart(folder, "--out", others)
    conversion = Conversion(
        original, settings, Storage("fp32"), team, keeps_checkpoint=True, single_pass=single_pass
    )
    work = WorkFolder(folder, work_dir, conversion.fingerprint)
    if not team.leads:
        return _assist(conversion.run, work, team, progress)
    _announce(conversion, work, progress, checkpoint=folder)
    with work.open(team), staged([folder]) as staging:
        made = conversion.run(work.path, progress).checkpoint.folder
        copy_folder(made, staging / folder.name, link=True)
    checkpoint = open_folder(folder)
    return team.from_leader(
        size_report(original, checkpoint.parameters, folder, checkpoint.weight_bytes)
    )


def finetune(
    source: StrPath,
    out: StrPath,
    *,
    teacher: StrPath,
    work_dir: StrPath | None = None,
    device: str | None = None,
    distributed: bool = False,
    force: bool = False,
    progress: Progress = SILENT,
    **options: Any,
) -> Report:
    """Distils a MoBE checkpoint from its original. After a kill, the same call resumes.

    `options` are the fields of `TuningOptions`.
    """
    settings, team = TuningOptions(**options), Team.join(device, distributed)
    folder = folder_output(out, "--out", force)
    student, original = open_source(source), open_source(teacher, "--teacher")
    if not isinstance(student, FactoredCheckpoint):
        raise MobeError(f"--in {source} is a plain checkpoint. `compress` it first.")
    require_apart(folder, "--out", [student.folder, original.folder, work_dir, settings.data])
    require_same_tokens(student, original)
    finetuning = Finetuning(original, settings, team)
    work = WorkFolder(folder, work_dir, finetuning.fingerprint(student))
    if not team.leads:
        return _assist(partial(finetuning.run, student), work, team, progress)
    size = tuned_bytes(student)
    require_space([(folder, size), work.needs(finetuning.disk_bytes + size)])
    with work.open(team), staged([folder]) as staging:
        tuned, tuning = finetuning.run(student, work.path, progress)
        copy_folder(tuned.folder, staging / folder.name, link=tuned is not student)
    report = size_report(student, tuned.parameters, folder, open_folder(folder).weight_bytes)
    return team.from_leader(replace(report, tuning=tuning))


def export(
    source: StrPath,
    out: StrPath,
    *,
    precision: str | None = None,
    max_size: str | int | None = None,
    target: str = Deployment.target,
    stages: int = Deployment.stages,
    work_dir: StrPath | None = None,
    device: str | None = None,
    distributed: bool = False,
    force: bool = False,
    progress: Progress = SILENT,
    **options: Any,
) -> Report:
    """Writes `out` and `out.data` from a MoBE or a plain checkpoint, and checks their logits.

    int4, the default, and `max_size` calibrate. `options` are `effort`, `calibration`, `seed` and
    `top_k`.
    """
    storage, team = Storage.of(precision, max_size), Team.join(device, distributed)
    settings = CompressOptions(0, **options)
    outputs = onnx_outputs(out, force)
    checkpoint = open_source(source)
    exporter = Exporter(checkpoint, storage, Deployment(target, stages), team.device, progress)
    conversion = Conversion(checkpoint, settings, storage, team)
    work = WorkFolder(outputs[0], work_dir, conversion.fingerprint)
    if not team.leads:
        return _assist(conversion.run, work, team, progress)
    _announce(conversion, work, progress, model=outputs[0])
    with work.open(team), staged(outputs) as staging:
        converted = conversion.run(work.path, progress)
        loses = storage.is_narrow or settings.top_k is not None
        report = exporter.write(converted, staging / outputs[0].name, compare=loses)
    return team.from_leader(replace(report, output=str(outputs[0])))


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
    return size_report(checkpoint, plain.parameters, folder, plain.weight_bytes)
