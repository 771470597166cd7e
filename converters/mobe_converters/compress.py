"""Fits the planned factors."""

from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any

from mobe_converters.calibration.statistics import Calibration
from mobe_converters.checkpoints.names import matrix_name
from mobe_converters.checkpoints.sources import public_name, source_record
from mobe_converters.factoring.factors import Factors, FactorShape
from mobe_converters.factoring.joint import Joint
from mobe_converters.factoring.layer import ExpertLayer
from mobe_converters.factoring.problem import Fit, Problem
from mobe_converters.fitter import Fitter
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.progress import Progress
from mobe_converters.sharing import Sharing


class Compression:
    def __init__(
        self,
        calibration: Calibration,
        fitter: Fitter,
        sharing: Sharing,
        shapes: Mapping[str, FactorShape],
    ) -> None:
        self._calibration, self._fitter, self._sharing = calibration, fitter, sharing
        self._shapes = shapes

    def _factored(self, layer: int) -> dict[str, str]:
        """Matrices' names, by projection."""
        names = {projection: matrix_name(layer, projection) for projection in PROJECTIONS}
        return {projection: name for projection, name in names.items() if name in self._shapes}

    def steps(self, layer: int) -> int:
        names = self._factored(layer).values()
        return sum(self._fitter.steps for name in names if not self._sharing.has(name))

    def _fit(self, name: str, problem: Problem, progress: Progress) -> Fit:
        if self._sharing.has(name):
            return problem.complete(self._sharing.bases(name))
        fitted = self._fitter.fit([name], Joint.of(problem), self._shapes[name], progress)
        return problem.complete(fitted.bases[0])

    def fit_layer(
        self, layer: int, experts: Callable[[], ExpertLayer], progress: Progress
    ) -> dict[str, Factors]:
        fits = {
            projection: self._fit(name, experts().problem(projection), progress)
            for projection, name in self._factored(layer).items()
        }
        if self._shapes and layer in self._calibration.source.moe_layers:
            errors = dict.fromkeys(PROJECTIONS, "whole")
            errors |= {name: f"{fit.relative_error:.2%}" for name, fit in fits.items()}
            listed = "  ".join(f"{name} {error:>6}" for name, error in errors.items())
            progress.note(f"Layer {layer:>2} error:  {listed}")
        return {name: fit.factors for name, fit in fits.items()}

    def record(self) -> dict[str, Any]:
        """For the checkpoint."""
        calibration, options = self._calibration, self._calibration.options
        paths = {
            "calibration": public_name(options.calibration) or "built-in",
            "bases_from": public_name(options.bases_from),
        }
        given = {key: value for key, value in (vars(options) | paths).items() if value is not None}
        return {
            "source": source_record(calibration.source.folder),
            "options": given,
            "calibration_tokens": calibration.tokens,
            "mobe_export": version("mobe-export"),
        }
