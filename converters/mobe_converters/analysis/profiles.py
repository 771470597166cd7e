"""A layer's experts, described in a few numbers."""

import math

import torch

from mobe_converters.factoring.layer import ExpertLayer
from mobe_converters.factoring.metric import effect_cost
from mobe_converters.reports import LayerProfile


def _shared_energy(layer: ExpertLayer, projection: str, rank: int) -> float:
    """From the singular values of all the experts, stacked along their shorter side."""
    moment = layer.matrices[projection].new_zeros([layer.geometry.long] * 2, dtype=torch.float32)
    for matrix in layer.matrices[projection]:
        rows = (matrix if layer.geometry.pool_first(projection) else matrix.mT).to(layer.dtype)
        moment += rows.mT @ rows
    energies = torch.linalg.eigvalsh(moment).clamp(min=0)
    return float(energies[-rank:].sum() / energies.sum().clamp(min=1e-30))


def profile(index: int, layer: ExpertLayer, rank: int) -> LayerProfile:
    assert layer.trace is not None
    experts = layer.geometry.experts
    load = layer.trace.experts.flatten().bincount(minlength=experts) / layer.trace.experts.numel()
    return LayerProfile(
        layer=index,
        redundancy={name: _shared_energy(layer, name, rank) for name in layer.matrices},
        evenness=math.exp(float(torch.special.entr(load).sum())) / experts,
        busiest=float(load.max()) * experts,
        dependence=effect_cost(layer.trace.effect),
    )
