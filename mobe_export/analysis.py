"""`analyze` as a function."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mobe_converters.analysis.forecast import forecast
from mobe_converters.analysis.survey import survey
from mobe_converters.calibration.statistics import Calibration
from mobe_converters.checkpoints.mobe import FactoredCheckpoint
from mobe_converters.checkpoints.sources import open_source
from mobe_converters.devices import choose_device, deterministic
from mobe_converters.files import require_space, staged
from mobe_converters.options import EFFORTS, NO_CALIBRATION, CompressOptions
from mobe_converters.planning.planner import Planner
from mobe_converters.planning.prices import fit_loss
from mobe_converters.progress import SILENT, Progress
from mobe_converters.reports import Analysis
from mobe_converters.team import Team
from mobe_converters.work import WorkFolder
from mobe_export.outputs import StrPath, page_output
from mobe_export.page import write_page
from mobe_runtime.errors import MobeError


def analyze(
    source: StrPath,
    *,
    report: StrPath | None = None,
    work_dir: StrPath | None = None,
    device: str | None = None,
    force: bool = False,
    progress: Progress = SILENT,
    **options: Any,
) -> Analysis:
    """Predicts what `convert` would give, from a short calibration. `report` is an HTML file.

    `options` are those of that conversion: `effort`, `calibration` and `seed`.
    """
    settings, team = CompressOptions(None, **options), Team(choose_device(device))
    if settings.calibration == NO_CALIBRATION:
        raise MobeError("analyze needs text to predict KL, so --calibration cannot be none.")
    page = page_output(report, force) if report else None
    original = open_source(source)
    if isinstance(original, FactoredCheckpoint):
        raise MobeError(f"--in {source} is compressed already. Analyze its original.")
    rank = Planner(original).rank
    calibration = Calibration(original, replace(settings, effort="fast"), team, needed=True)
    fingerprint = calibration.fingerprint("analyze")
    work = WorkFolder(Path.cwd() / f"analyze-{fingerprint}", work_dir, fingerprint)
    require_space([work.needs(calibration.disk_bytes)])
    with work.open(team), ExitStack() as outputs, torch.no_grad(), deterministic():
        staging = outputs.enter_context(staged([page])) if page else None
        found = survey(calibration.gather(work.path, progress), rank, progress)
        effort, tokens = EFFORTS[settings.effort], calibration.tokens
        # A text that ran short here will be no longer for the conversion.
        fitted = effort.tokens if tokens == calibration.effort.tokens else tokens
        loss = fit_loss(original.geometry, tokens, fitted, effort.steps)
        analysis = forecast(original, Planner(original).priced(found.prices, loss), found, tokens)
        if page and staging:
            write_page(staging / page.name, original, analysis)
    return analysis
