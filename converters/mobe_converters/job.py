"""What a conversion will do, from the model's config and the options alone."""

from collections.abc import Mapping

from mobe_converters.checkpoints.architecture import Architecture
from mobe_converters.factoring.factors import FactorShape
from mobe_converters.options import EFFORTS, NO_CALIBRATION, CompressOptions, Storage
from mobe_converters.planning.planner import Plan, Planner
from mobe_converters.sharing import may_share
from mobe_runtime.errors import MobeError


class Job:
    """Making one refuses what the options or the model's sizes rule out."""

    def __init__(
        self,
        model: Architecture,
        options: CompressOptions,
        storage: Storage,
        donor_shapes: Mapping[str, FactorShape] | None = None,
        *,
        keeps_checkpoint: bool = False,
        analyses: bool = False,
        may_tune: bool = False,
        single_pass: bool = False,
    ) -> None:
        self.model, self.options, self.storage = model, options, storage
        self.factors, self.analyses, self.single_pass = (
            options.reduction != 0,
            analyses,
            single_pass,
        )
        self.keeps_checkpoint, self.effort = keeps_checkpoint, EFFORTS[options.effort]
        calibrates = options.calibration != NO_CALIBRATION
        if analyses and not calibrates:
            raise MobeError("--report needs text to predict KL, so --calibration cannot be none.")
        if (self.factors or keeps_checkpoint or analyses) and model.is_factored:
            raise MobeError(
                f"--in {model.folder} is already a MoBE checkpoint. `export` turns it into ONNX."
            )
        self.planner = Planner(model, options)
        if donor_shapes:
            self.planner = self.planner.given(donor_shapes)
        self.rank = self.planner.rank if self.factors or analyses else None
        self.unpriced = self.plan(self.planner)
        self.needs_statistics = bool(self.rank) or storage.is_narrow
        self.tokens = self.effort.tokens * (calibrates and self.needs_statistics)
        self.shares = self.factors and may_share(options.share_bases, self.unpriced.shapes)
        loses = self.factors or storage.is_narrow or options.top_k is not None
        self.tuning_tokens = self.effort.tuning_tokens * (may_tune and loses and calibrates)
        # Rounded layers hold all that an export needs.
        wants_weights = (self.factors or single_pass) and not storage.is_narrow
        self.writes_checkpoint = keeps_checkpoint or wants_weights
        if single_pass and (need := self.needs_whole_model):
            raise MobeError(
                f"--single-pass drops each layer once it is done, but {need} needs all."
            )

    @property
    def needs_whole_model(self) -> str | None:
        """The option that rules out a single pass, if any does."""
        needs = {
            "--report": self.analyses,
            "--max-size": self.storage.max_size is not None,
            "--effort thorough": self.tuning_tokens,
            "sharing bases": self.shares,
        }
        return next((name for name, is_asked in needs.items() if is_asked), None)

    def plan(self, planner: Planner) -> Plan:
        reduction, storage = self.options.reduction, self.storage
        if storage.max_size is not None:
            return planner.within(reduction, storage.max_size)
        assert storage.precision is not None
        return planner.at_precision(reduction, storage.precision)
