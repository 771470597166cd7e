"""How a conversion fits one pool: with its seed and effort, afresh or from another checkpoint's."""

import zlib
from collections.abc import Sequence
from functools import partial

import torch

from mobe_converters.calibration.statistics import Calibration
from mobe_converters.checkpoints.architecture import Architecture
from mobe_converters.checkpoints.mobe import FactoredCheckpoint
from mobe_converters.checkpoints.names import matrix_place
from mobe_converters.checkpoints.sources import open_source
from mobe_converters.factoring.factors import Bases, FactorShape
from mobe_converters.factoring.fit import cluster_bases, fit_bases, refit_bases
from mobe_converters.factoring.joint import Fitted, Joint
from mobe_converters.progress import Progress
from mobe_runtime.errors import MobeError

_REFIT_STEPS = 0.25  # of the effort's


def open_donor(name: str, source: Architecture) -> FactoredCheckpoint:
    donor = open_source(name, "--bases-from")
    if not isinstance(donor, FactoredCheckpoint) or not donor.factor_shapes:
        raise MobeError(f"--bases-from {name} has no bases. `compress` makes checkpoints that do.")
    ours, theirs = ((each.moe_layers, each.geometry.shape("gate")) for each in (source, donor))
    if ours != theirs:
        raise MobeError(
            f"--bases-from {name} is not a variant of this model: its layers or experts differ."
        )
    return donor


class Fitter:
    def __init__(self, calibration: Calibration, donor: FactoredCheckpoint | None) -> None:
        self._calibration, self._donor = calibration, donor
        steps = calibration.effort.steps
        self.steps = max(1, round(_REFIT_STEPS * steps)) if donor else steps

    def fit(
        self,
        names: Sequence[str],
        joint: Joint,
        shape: FactorShape,
        progress: Progress,
        try_clusters: bool = False,
    ) -> Fitted:
        """`names` are the matrices of `joint`'s layers."""
        dtype, on_step = self._calibration.source.dtype, partial(progress.advance, len(names))
        if self._donor:
            start = [self._donor.bases(name) for name in names]
            pool = start[0].pool.to(dtype)
            start = [Bases(pool, each.usage, each.activation) for each in start]
            refitted = refit_bases(joint, shape, self.steps, start, on_step)
            return Fitted(joint, start).or_better(Fitted(joint, refitted))
        # Its own stream for each pool, so that a resumed run draws the same numbers.
        layer, projection = matrix_place(names[0])
        seed = zlib.crc32(f"{layer} {projection}".encode(), self._calibration.options.seed)
        generator = torch.Generator().manual_seed(seed)
        fitted = Fitted(joint, fit_bases(joint, shape, self.steps, generator, dtype, on_step))
        if try_clusters and not shape.activation:
            return fitted.or_better(Fitted(joint, cluster_bases(joint, shape, generator, dtype)))
        return fitted
