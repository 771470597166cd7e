"""How alike the spaces are that sets of rows span, and which sets belong together."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from scipy.cluster import hierarchy, vq
from torch.nn import functional

_PROBES = 64  # likeness then has a standard error of about 0.02


@cache
def _probes(size: int) -> torch.Tensor:
    normal = torch.randn(size, min(size, _PROBES), generator=torch.Generator().manual_seed(0))
    probes: torch.Tensor = torch.linalg.qr(normal).Q
    return probes


def sketch(rows: torch.Tensor) -> torch.Tensor:
    """A unit vector. Two have the product 1 for one space, and about 0 for unrelated ones."""
    seen = rows.float() @ _probes(rows.shape[1]).to(rows.device)
    moment = seen.mT @ seen
    moment.diagonal().sub_(moment.diagonal().mean())
    return functional.normalize(moment.flatten(), dim=0, eps=1e-30).cpu()


def k_means(sketches: torch.Tensor, count: int) -> list[int]:
    """Each sketch's cluster. Starting from Ward's clusters, it needs no restarts."""
    if len(sketches) <= count:
        return list(range(len(sketches)))
    points = sketches.double().numpy()
    labels = hierarchy.fcluster(hierarchy.ward(points), count, "maxclust")
    centres = np.stack([points[labels == label].mean(0) for label in np.unique(labels)])
    return [int(label) for label in vq.kmeans2(points, centres, minit="matrix")[1]]


def alike(likeness: Sequence[Sequence[float]], least: float) -> list[list[int]]:
    """Clusters of several members, which were joined at a mean likeness of `least` or more."""
    if len(likeness) < 2:
        return []
    distances = (1 - np.array(likeness))[np.triu_indices(len(likeness), 1)].clip(0)
    labels = hierarchy.fcluster(hierarchy.average(distances), 1 - least, "distance")
    clusters = (np.flatnonzero(labels == label).tolist() for label in np.unique(labels))
    return sorted(cluster for cluster in clusters if len(cluster) > 1)
