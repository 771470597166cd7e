"""Gather, plan, fit, round and fine-tune. Every layer of each is a point to resume from."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from mobe_converters.analysis.forecast import forecast
from mobe_converters.analysis.survey import survey
from mobe_converters.calibration.statistics import Calibration, Statistics
from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.mobe import FactoredCheckpoint, MobeWriter
from mobe_converters.checkpoints.rounded import RoundedCheckpoint
from mobe_converters.checkpoints.sources import open_folder, with_top_k
from mobe_converters.compress import Compression
from mobe_converters.devices import deterministic
from mobe_converters.finetune import Finetuning
from mobe_converters.fitter import Fitter, open_donor
from mobe_converters.job import Job
from mobe_converters.layer_loop import LayerLoop
from mobe_converters.needs import SINGLE_PASS_COST, Needs
from mobe_converters.options import CompressOptions, Storage, TuningOptions, size_text
from mobe_converters.planning.planner import Plan, Planner
from mobe_converters.planning.prices import fit_loss
from mobe_converters.progress import Progress
from mobe_converters.quantise import Quantisation
from mobe_converters.reports import Analysis, Prediction, Tuning
from mobe_converters.sharing import Sharing, groups_to_share
from mobe_converters.team import Team
from mobe_runtime.errors import MobeError

_WORTH_SAYING = 0.8  # of the predicted KL


@dataclass(frozen=True)
class Converted:
    checkpoint: Checkpoint  # to export: the source or a MoBE checkpoint, perhaps rounded
    folder: Path | None  # of the MoBE checkpoint, if one was written
    plan: Plan
    analysis: Analysis | None = None
    tuning: Tuning | None = None


class Conversion:
    """Making one checks all that can be checked without the weights, and writes nothing.

    `wishes` are `Job`'s keywords.
    """

    def __init__(
        self,
        original: Checkpoint,
        options: CompressOptions,
        storage: Storage,
        team: Team,
        **wishes: bool,
    ) -> None:
        source = self._source = with_top_k(original, options.top_k)
        donor = open_donor(options.bases_from, source) if options.bases_from else None
        shapes = donor.factor_shapes if donor else None
        job = self._job = Job(source, options, storage, shapes, **wishes)
        if job.single_pass and team.size > 1:
            raise MobeError("--single-pass takes the layers in order, so it runs on one rank.")
        self.calibration = Calibration(source, options, team, needed=job.needs_statistics)
        self.needs = Needs(job, source, self.calibration.tokens, team)
        self._fitter, self._finetuning = Fitter(self.calibration, donor), None
        if job.tuning_tokens:
            tuning = TuningOptions(tokens=job.tuning_tokens, seed=options.seed)
            self._finetuning = Finetuning(original, tuning, team)
        self.fingerprint = self.calibration.fingerprint(
            job.rank,
            storage.is_narrow,
            storage.max_size,
            donor and donor.stamps(),
            job.tuning_tokens,
            job.single_pass,
            job.writes_checkpoint,
        )

    @torch.no_grad()
    @deterministic()
    def run(self, work: Path, progress: Progress, advise: bool = False) -> Converted:
        """Resumes from what `work` holds. With `advise`, says what the plan should give."""
        job = self._job
        converted = Converted(self._source, None, job.unpriced)
        if job.single_pass:
            progress.note(f"Working in a single pass. {SINGLE_PASS_COST}")
            self._source.shards.borrow_into(work / "shards")
            converted = self._shrink(Statistics(self.calibration, work), work, progress, advise)
        elif job.needs_statistics or job.writes_checkpoint:
            statistics = self.calibration.gather(work, progress)
            converted = self._shrink(statistics, work, progress, advise)
        if self._finetuning:
            tuned, tuning = self._finetuning.run(converted.checkpoint, work, progress)
            folder = tuned.folder if isinstance(tuned, FactoredCheckpoint) else converted.folder
            converted = replace(converted, checkpoint=tuned, folder=folder, tuning=tuning)
        return converted

    def _shrink(
        self, statistics: Statistics, work: Path, progress: Progress, advise: bool
    ) -> Converted:
        job, source, calibration = self._job, self._source, self.calibration
        planner, plan, analysis, groups = job.planner, job.unpriced, None, []
        if job.needs_statistics and not job.single_pass:
            found, tokens = survey(statistics, job.rank, progress), calibration.tokens
            loss = fit_loss(source.geometry, tokens, tokens, calibration.effort.steps)
            usual = Planner(source).priced(found.prices, loss)
            planner = planner.priced(found.prices, loss)
            plan = job.plan(planner)
            if advise and tokens:
                self._advise(usual, plan.prediction, progress)
            if job.analyses:
                analysis = forecast(source, usual, found, tokens)
            if job.factors:
                groups = groups_to_share(job.options.share_bases, plan.shapes, found)
        sharing = Sharing(statistics, self._fitter, plan.shapes, groups)
        if groups:
            plan = job.plan(planner.given(sharing.fit(progress)))
        folder = work / "checkpoint" if job.writes_checkpoint else None
        LayerLoop(
            statistics,
            Compression(calibration, self._fitter, sharing, plan.shapes if job.factors else {}),
            MobeWriter(source, folder, plan.shapes) if folder else None,
            Quantisation(statistics, plan, work) if job.storage.is_narrow else None,
            job.single_pass,
        ).run(plan.shapes, progress)
        checkpoint = open_folder(folder) if folder else source
        if job.storage.is_narrow:
            checkpoint = RoundedCheckpoint(source, plan.shapes, work)
        return Converted(checkpoint, folder, plan, analysis)

    def _advise(self, planner: Planner, planned: Prediction, progress: Progress) -> None:
        progress.note(
            f"Plan: {size_text(planned.bytes)} with {planned.reduction:.1%} of the parameters "
            f"removed; predicted KL {planned.kl:.2g}."
        )
        best = planner.within(None if self._job.rank else 0, planned.bytes).prediction
        if best.kl < _WORTH_SAYING * planned.kl:
            progress.note(
                f"{best.options}, with no --reduction or --precision, should do better in the "
                f"same bytes: predicted KL {best.kl:.2g}."
            )
