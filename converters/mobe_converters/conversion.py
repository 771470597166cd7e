"""Gather, plan, fit, round and fine-tune. Every layer of each is a point to resume from."""

from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch

from mobe_converters.analysis.forecast import forecast
from mobe_converters.analysis.survey import survey
from mobe_converters.calibration.statistics import Calibration, Statistics
from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.mobe import FactoredCheckpoint
from mobe_converters.checkpoints.rounded import RoundedCheckpoint
from mobe_converters.checkpoints.sources import open_folder, with_top_k
from mobe_converters.compress import Compression
from mobe_converters.devices import deterministic
from mobe_converters.finetune import Finetuning, tuned_bytes
from mobe_converters.fitter import Fitter, open_donor
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.options import (
    EFFORTS,
    NO_CALIBRATION,
    CompressOptions,
    Storage,
    TuningOptions,
    size_text,
)
from mobe_converters.planning.planner import Plan, Planner
from mobe_converters.planning.prices import fit_loss
from mobe_converters.progress import Progress
from mobe_converters.quantise import Quantisation
from mobe_converters.reports import Analysis, Prediction, Tuning
from mobe_converters.sharing import Sharing, groups_to_share, may_share, waiting_bytes
from mobe_runtime.errors import MobeError

_LAYER_STEPS = 40  # a layer's metrics take about as long as so many steps of a fit
_ROUNDING_STEPS = 50
_WORTH_SAYING = 0.8  # of the predicted KL


@dataclass(frozen=True)
class Converted:
    checkpoint: Checkpoint  # to export: the source or a MoBE checkpoint, perhaps rounded
    folder: Path | None  # of the MoBE checkpoint, if one was written
    plan: Plan
    analysis: Analysis | None = None
    tuning: Tuning | None = None


class Conversion:
    """Making one checks all that can be checked without the weights, and writes nothing."""

    def __init__(
        self,
        original: Checkpoint,
        options: CompressOptions,
        storage: Storage,
        device: torch.device,
        keeps_checkpoint: bool = False,
        analyses: bool = False,
        may_tune: bool = False,
    ) -> None:
        self._factors, self._keeps_checkpoint = options.reduction != 0, keeps_checkpoint
        self._writes_checkpoint = self._factors or keeps_checkpoint
        if analyses and options.calibration == NO_CALIBRATION:
            raise MobeError("--report needs text to predict KL, so --calibration cannot be none.")
        if (self._writes_checkpoint or analyses) and isinstance(original, FactoredCheckpoint):
            raise MobeError(
                f"--in {original.folder} is already a MoBE checkpoint. `export` turns it into ONNX."
            )
        source = self._source = with_top_k(original, options.top_k)
        self._options, self._storage = options, storage
        donor = open_donor(options.bases_from, source) if options.bases_from else None
        self._planner = Planner(source, options)
        if donor:
            self._planner = self._planner.given(donor.factor_shapes)
        self._rank = self._planner.rank if self._factors or analyses else None
        self._estimate = self._plan(self._planner)
        self._priced, self._analyses = bool(self._rank) or storage.is_narrow, analyses
        self.calibration = Calibration(source, options, device, needed=self._priced)
        self._fitter, self._finetuning = Fitter(self.calibration, donor), None
        tokens = EFFORTS[options.effort].tuning_tokens
        loses = self._factors or storage.is_narrow or source.geometry != original.geometry
        if may_tune and tokens and loses and options.calibration != NO_CALIBRATION:
            tuning = TuningOptions(tokens=tokens, seed=options.seed)
            self._finetuning = Finetuning(original, tuning, device)
        self.fingerprint = self.calibration.fingerprint(
            self._rank,
            storage.is_narrow,
            storage.max_size,
            donor and donor.stamps(),
            bool(self._finetuning),
        )

    def _plan(self, planner: Planner) -> Plan:
        reduction, storage = self._options.reduction, self._storage
        if storage.max_size is not None:
            return planner.within(reduction, storage.max_size)
        assert storage.precision is not None
        return planner.at_precision(reduction, storage.precision)

    @property
    def output_bytes(self) -> int:
        return self._estimate.prediction.bytes

    @property
    def checkpoint_bytes(self) -> int:
        """Whole matrices stay as they are stored, and factors take the embedding's type."""
        source, geometry = self._source, self._source.geometry
        if not self._writes_checkpoint:
            return 0
        shapes = self._estimate.shapes.values()
        factors = sum(geometry.parameters - shape.saving(geometry) for shape in shapes)
        whole = 1 - len(shapes) * geometry.parameters / source.parameters
        planned = int(source.weight_bytes * whole + factors * source.dtype.itemsize)
        # Under --max-size, the prices may yet leave everything whole.
        return planned if self._storage.precision else max(planned, source.weight_bytes)

    @property
    def work_bytes(self) -> int:
        """At most, at the peak. Rounded weights wait at a byte each."""
        source = self._source
        rounded = source.parameters if self._storage.is_narrow else 0
        total = self.calibration.disk_bytes + self.checkpoint_bytes + rounded
        if self._factors and may_share(self._options.share_bases, self._estimate.shapes):
            total += waiting_bytes(source, self.calibration.dtype)
        if self._finetuning:
            total += self._finetuning.disk_bytes + (0 if rounded else tuned_bytes(source))
        return total

    @torch.no_grad()
    @deterministic()
    def run(self, work: Path, progress: Progress, advise: bool = False) -> Converted:
        """Resumes from what `work` holds. With `advise`, says what the plan should give."""
        converted = Converted(self._source, None, self._estimate)
        if self._priced or self._writes_checkpoint:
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
        source, calibration, planner = self._source, self.calibration, self._planner
        plan, analysis, groups = self._estimate, None, []
        if self._priced:
            found, tokens = survey(statistics, self._rank, progress), calibration.tokens
            loss = fit_loss(source.geometry, tokens, tokens, calibration.effort.steps)
            usual = Planner(source).priced(found.prices, loss)
            planner = planner.priced(found.prices, loss)
            plan = self._plan(planner)
            if advise and tokens:
                self._advise(usual, plan.prediction, progress)
            if self._analyses:
                analysis = forecast(source, usual, found, tokens)
            if self._factors:
                groups = groups_to_share(self._options.share_bases, plan.shapes, found)
        sharing = Sharing(statistics, self._fitter, plan.shapes, groups)
        if groups:
            plan = self._plan(planner.given(sharing.fit(progress)))
        compression = quantisation = None
        if self._keeps_checkpoint or (self._factors and plan.shapes):
            folder = work / "checkpoint"
            compression = Compression(calibration, self._fitter, sharing, plan.shapes, folder)
        if self._storage.is_narrow:
            quantisation = Quantisation(statistics, plan, work)
        _work_through_layers(statistics, compression, quantisation, progress)
        checkpoint = open_folder(compression.folder) if compression else source
        if quantisation:
            checkpoint = RoundedCheckpoint(checkpoint, work)
        return Converted(checkpoint, compression.folder if compression else None, plan, analysis)

    def _advise(self, planner: Planner, planned: Prediction, progress: Progress) -> None:
        progress.note(
            f"Plan: {size_text(planned.bytes)} with {planned.reduction:.1%} of the parameters "
            f"removed; predicted KL {planned.kl:.2g}."
        )
        best = planner.within(None if self._rank else 0, planned.bytes).prediction
        if best.kl < _WORTH_SAYING * planned.kl:
            progress.note(
                f"{best.options}, with no --reduction or --precision, should do better in the "
                f"same bytes: predicted KL {best.kl:.2g}."
            )


def _work_through_layers(
    statistics: Statistics,
    compression: Compression | None,
    quantisation: Quantisation | None,
    progress: Progress,
) -> None:
    """A layer is rounded as soon as it is fitted, while its metrics are at hand."""
    source = statistics.source
    fits = {layer: compression.steps(layer) if compression else 0 for layer in source.layers}
    rest = _LAYER_STEPS + (_ROUNDING_STEPS if quantisation else 0)
    fitted = {i for i in fits if not compression or compression.writer.has_layer(i)}
    finished = {i for i in fitted if not quantisation or quantisation.has_layer(i)}
    progress.start(
        "Fitting" if any(fits.values()) or not quantisation else "Rounding",
        sum(fits.values()) + rest * len(fits),
        sum(fits[layer] for layer in fitted) + rest * len(finished),
    )
    if quantisation and not quantisation.has_layer(None):
        quantisation.write_vocabulary()
    for layer in source.layers:
        experts = cache(partial(statistics.experts, layer))
        if compression and layer not in fitted:
            compression.write_layer(layer, experts, progress)
        if quantisation and layer not in finished:
            projections = PROJECTIONS if layer in source.moe_layers else ()
            stored = {
                name: (compression and compression.writer.factors(layer, name))
                or source.experts(layer, name)
                for name in projections
            }
            quantisation.write_layer(layer, stored, experts)
        if layer not in finished:
            progress.advance(rest)
        statistics.discard(layer)
    if compression and not compression.writer.finished:
        compression.finish()
