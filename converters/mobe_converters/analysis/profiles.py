"""A layer's experts, described in a few numbers."""

import math
from collections.abc import Mapping

import torch

from mobe_converters.factoring.layer import ExpertLayer
from mobe_converters.factoring.likeness import sketch
from mobe_converters.factoring.metric import effect_cost
from mobe_converters.factoring.solve import moment_of
from mobe_converters.reports import LayerProfile


class Spectrum:
    """The SVD of one projection of all the experts, stacked along their shorter side."""

    def __init__(self, layer: ExpertLayer, projection: str, rank: int) -> None:
        stack, geometry = layer.matrices[projection], layer.geometry
        moment = torch.zeros([geometry.long] * 2, device=layer.room.device)
        for matrix in stack:
            rows = (matrix if geometry.pool_first(projection) else matrix.mT).to(layer.dtype)
            moment += moment_of(rows)
        energies, axes = torch.linalg.eigh(moment)
        energies = energies.clamp(min=0)
        self.shared_energy = float(energies[-rank:].sum() / energies.sum().clamp(min=1e-30))
        self.sketch = sketch(axes[:, -rank:].mT)  # of the basis that holds that energy


def profile(index: int, layer: ExpertLayer, spectra: Mapping[str, Spectrum]) -> LayerProfile:
    assert layer.trace is not None
    experts = layer.geometry.experts
    load = layer.trace.experts.flatten().bincount(minlength=experts) / layer.trace.experts.numel()
    return LayerProfile(
        layer=index,
        redundancy={name: spectrum.shared_energy for name, spectrum in spectra.items()},
        evenness=math.exp(float(torch.special.entr(load).sum())) / experts,
        busiest=float(load.max()) * experts,
        dependence=effect_cost(layer.trace.effect),
    )
