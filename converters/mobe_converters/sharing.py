"""Pools that several layers share: which layers, and their fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from mobe_converters.analysis.survey import Survey
from mobe_converters.calibration.statistics import Statistics
from mobe_converters.checkpoints.architecture import Architecture
from mobe_converters.checkpoints.names import matrix_name, matrix_place
from mobe_converters.factoring.factors import Bases, FactorShape
from mobe_converters.factoring.joint import Fitted, Joint
from mobe_converters.factoring.likeness import alike
from mobe_converters.factoring.problem import Problem
from mobe_converters.files import write_tensors
from mobe_converters.fitter import Fitter
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.progress import Progress

_LEAST_LIKENESS = 0.5  # for `auto` to try a cluster

Group = tuple[str, ...]  # the names of matrices


def _given_groups(shapes: Mapping[str, FactorShape]) -> list[Group]:
    return sorted({shape.shared_by for shape in shapes.values()} - {()})


def may_share(mode: str, shapes: Mapping[str, FactorShape]) -> bool:
    return mode != "layer" or bool(_given_groups(shapes))


def groups_to_share(mode: str, shapes: Mapping[str, FactorShape], survey: Survey) -> list[Group]:
    if mode == "layer":
        return _given_groups(shapes)
    groups = []
    for projection in PROJECTIONS:
        layers = [layer for layer, kind in map(matrix_place, shapes) if kind == projection]
        names = [matrix_name(layer, projection) for layer in sorted(layers)]
        likeness = survey.likeness(names)
        clusters = alike(likeness, _LEAST_LIKENESS) if mode == "auto" else [[*range(len(names))]]
        groups += [tuple(names[i] for i in cluster) for cluster in clusters if len(cluster) > 1]
    return groups


def waiting_bytes(source: Architecture, dtype: torch.dtype) -> int:
    """At most, of the problems and the pools on disk."""
    geometry = source.geometry
    metrics = geometry.experts * (geometry.hidden**2 + geometry.width**2)
    each = (2 * geometry.parameters + metrics) * dtype.itemsize + 6 * geometry.parameters
    return (each + 8 * geometry.hidden**2) * len(PROJECTIONS) * len(source.moe_layers)


def _tensors(names: Group, fitted: Fitted) -> dict[str, torch.Tensor]:
    usages = {f"{name}.usage": each.usage for name, each in zip(names, fitted.bases, strict=True)}
    return usages | {f"{names[0]}.pool": fitted.bases[0].pool}


class Sharing:
    """Each group's pools go to a file, which is a point to resume from.

    A shared pool has as many rows as its layers' own pools would have had together.
    """

    def __init__(
        self,
        statistics: Statistics,
        fitter: Fitter,
        shapes: Mapping[str, FactorShape],
        groups: Sequence[Group],
    ) -> None:
        self._statistics, self._fitter = statistics, fitter
        self._shapes, self._groups = shapes, groups
        self._on_trial = statistics.calibration.options.share_bases == "auto"

    def _path(self, kind: str, name: str) -> Path:
        return self._statistics.folder / f"{kind}-{name}.safetensors"

    def _joined(self, group: Group) -> FactorShape:
        first = self._shapes[group[0]]
        if first.shared_by:
            return first
        blocks = sum(self._shapes[name].pool_blocks for name in group)
        return replace(first, pool_blocks=blocks, shared_by=group)

    def fit(self, progress: Progress) -> dict[str, FactorShape]:
        """Gives every factored matrix's shape, shared or not."""
        team = self._statistics.calibration.team
        own = team.share(self._groups)
        waiting = [group for group in own if not self._path("group", group[0]).exists()]
        names = [name for group in waiting for name in group]
        if waiting:
            self._write_problems(names, progress)
            steps, count = self._fitter.steps * (1 + self._on_trial), sum(map(len, own))
            progress.start("Sharing", steps * count, steps * (count - len(names)))
        for group in waiting:
            write_tensors(self._path("group", group[0]), self._fit_group(group, progress))
            for name in group:
                self._path("problem", name).unlink()
        team.wait()
        shapes = dict(self._shapes)
        for group in self._groups:
            with safe_open(self._path("group", group[0]), "pt") as file:
                if f"{group[1]}.pool" not in file.keys():  # noqa: SIM118 - it has no `in`
                    shapes |= dict.fromkeys(group, self._joined(group))
        return shapes

    def _write_problems(self, names: Sequence[str], progress: Progress) -> None:
        """They wait on disk, so that memory holds one layer's at a time."""
        places = [matrix_place(name) for name in names if not self._path("problem", name).exists()]
        layers = sorted({layer for layer, _ in places})
        progress.start("Weighing", len(layers))
        for layer in layers:
            experts = self._statistics.experts(layer)
            for projection in (projection for at, projection in places if at == layer):
                path = self._path("problem", matrix_name(layer, projection))
                fields = vars(experts.problem(projection))
                write_tensors(path, {k: v[:] if v.shape else v for k, v in fields.items()})
            progress.advance()

    def _problem(self, name: str) -> Problem:
        device = str(self._statistics.calibration.device)
        return Problem(**load_file(self._path("problem", name), device=device))

    def _fit(self, names: Group, shape: FactorShape, progress: Progress) -> Fitted:
        joint = Joint([partial(self._problem, name) for name in names])
        return self._fitter.fit(names, joint, shape, progress, try_clusters=True)

    def _fit_group(self, group: Group, progress: Progress) -> dict[str, torch.Tensor]:
        shared = self._fit(group, self._joined(group), progress)
        layers = ", ".join(str(matrix_place(name)[0]) for name in group)
        subject = f"The {matrix_place(group[0])[1]} matrices of layers {layers}"
        if not self._on_trial:
            progress.note(f"{subject} share their bases.")
            return _tensors(group, shared)
        apart = {name: self._fit((name,), self._shapes[name], progress) for name in group}
        ratio = shared.loss / (sum(each.loss for each in apart.values()) + 1e-30)
        verdict = "share their bases" if ratio < 1 else "keep their own bases"
        progress.note(f"{subject} {verdict}: sharing gives {ratio:.2g} times the error.")
        if ratio < 1:
            return _tensors(group, shared)
        return {k: v for name, own in apart.items() for k, v in _tensors((name,), own).items()}

    def has(self, name: str) -> bool:
        return any(name in group for group in self._groups)

    def bases(self, name: str) -> Bases:
        first = next(group[0] for group in self._groups if name in group)
        tensors = load_file(self._path("group", first))
        pool = tensors.get(f"{name}.pool", tensors[f"{first}.pool"])
        return Bases(pool, tensors[f"{name}.usage"], self._shapes[name].activation)
