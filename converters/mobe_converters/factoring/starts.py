"""Where a fit begins. Pools here are whitened, and at unit variance."""

import torch
from torch.nn import functional

from mobe_converters.factoring.factors import FactorShape
from mobe_converters.factoring.joint import Joint
from mobe_converters.factoring.likeness import k_means, sketch
from mobe_converters.factoring.problem import top_rows

_NOISE = 0.3
_MIXING_MARGIN = 3.0  # of an expert's own cluster, in logits

# A pool, and every expert's usage of it, layer after layer.
Start = tuple[torch.Tensor, torch.Tensor]


def _rotation(size: int, generator: torch.Generator, device: torch.device) -> torch.Tensor:
    normal = torch.randn(size, size, generator=generator).to(device)
    rotation: torch.Tensor = torch.linalg.qr(normal).Q
    return rotation


def _blocks(bases: torch.Tensor, shape: FactorShape) -> torch.Tensor:
    """Orthonormal rows, [..., rank, long], repeated until they fill the pool."""
    long = bases.shape[-1]
    blocks: torch.Tensor = (bases * long**0.5).reshape(-1, shape.block, long)
    return blocks[torch.arange(shape.pool_blocks) % len(blocks)]


def _noisy(pool: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    seed = int(torch.randint(2**62, (), generator=generator))
    nearby = torch.Generator(pool.device).manual_seed(seed)  # a pool can have billions of weights
    return (
        torch.empty_like(pool, dtype=torch.float32).normal_(0, _NOISE, generator=nearby).add_(pool)
    )


def dealt(joint: Joint, shape: FactorShape, generator: torch.Generator) -> Start:
    """Copies of the rows that matter most to all the experts, with noise to set them apart.

    Position j deals the experts evenly among the blocks j, j + rank blocks, and so on.
    """
    experts, positions = joint.experts * len(joint.layers), []
    for position in range(shape.rank_blocks):
        choices = torch.arange(position, shape.pool_blocks, shape.rank_blocks)
        positions.append(choices[torch.randperm(experts, generator=generator) % len(choices)])
    basis = _rotation(shape.rank, generator, joint.device) @ top_rows(joint.moment(), shape.rank)
    return _noisy(_blocks(basis, shape), generator), torch.stack(positions, 1).to(joint.device)


def _cluster_bases(
    joint: Joint, shape: FactorShape, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """k-means of the experts, and the SVD of each cluster: [bases, rank, long], and the labels."""
    labels = k_means(torch.stack([sketch(target) for target in joint.targets()]), shape.bases)
    moments = joint.moments(labels, shape.bases)
    common = _rotation(shape.rank, generator, joint.device) @ top_rows(moments.sum(0), shape.rank)
    bases = []
    for moment in moments:
        rows = top_rows(moment, shape.rank)
        # Turned to face the common rows, so that sums of bases do not cancel.
        left, _, right = torch.linalg.svd(common @ rows.mT)
        bases.append(left @ right @ rows)
    return torch.stack(bases), torch.tensor(labels, device=joint.device)


def clustered(joint: Joint, shape: FactorShape, generator: torch.Generator) -> Start:
    """Each expert selects its cluster's whole basis."""
    bases, labels = _cluster_bases(joint, shape, generator)
    positions = torch.arange(shape.rank_blocks, device=joint.device)
    return _blocks(bases, shape), labels[:, None] * shape.rank_blocks + positions


def mixed(joint: Joint, shape: FactorShape, generator: torch.Generator) -> Start:
    """Each expert leans toward its cluster's basis. The usage is logits."""
    bases, labels = _cluster_bases(joint, shape, generator)
    logits = _MIXING_MARGIN * functional.one_hot(labels, shape.bases)
    return _noisy(_blocks(bases, shape), generator), _noisy(logits, generator)
