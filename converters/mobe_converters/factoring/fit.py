"""Fits a pool to the layers that use it, by gradient steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch

from mobe_converters.factoring import starts
from mobe_converters.factoring.factors import Bases, FactorShape
from mobe_converters.factoring.joint import Joint
from mobe_converters.factoring.problem import Problem

_RATE = 0.4  # a step's size beside the pool's, which starts at unit variance
_REFIT_SHARE = 0.1  # of the rates, from a pool that is fitted already
_MOMENTUM = (0.65, 0.92)  # at the start, and from halfway
_DECAY_SHARE = 0.6  # of the steps, at the end
_MIXING_RATE = 0.2
_MIX_SPREAD = 0.15  # of the bases, which decides how far the activation bends them


class _Form(ABC):
    """A pool under descent, in the whitened space."""

    def __init__(self, joint: Joint, shape: FactorShape, start: starts.Start) -> None:
        self.joint, self.shape = joint, shape
        self.pool, self.usage = start

    @abstractmethod
    def gradient(self, pace: float) -> torch.Tensor:
        """Of the pool. The form's other parameters take their step, at this share of their rate."""

    @abstractmethod
    def stored(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The pool and the usage, as a checkpoint holds them."""

    def bases(self, dtype: torch.dtype) -> list[Bases]:
        pool, usage = self.stored()
        pool, usages = pool.to(dtype).cpu(), usage.cpu().split(self.joint.experts)
        return [Bases(pool, each.clone(), self.shape.activation) for each in usages]


def _stored_gradient(problem: Problem, rows: torch.Tensor, group: slice) -> torch.Tensor:
    """For rows that are not whitened."""
    if not problem.along_hidden:
        return problem.gradient(rows, group)
    colour = problem.colour.to(rows.dtype)
    return problem.gradient(rows @ colour, group) @ colour


class _Select(_Form):
    def gradient(self, pace: float) -> torch.Tensor:
        joint, gradient = self.joint, torch.zeros_like(self.pool)
        alone = len(joint.layers) == 1  # so the layer's whitened space is the pool's
        pool = (self.pool if alone else joint.stored(self.pool)).to(joint.dtype)
        usages = self.usage.split(joint.experts)
        for layer, weight, usage in zip(joint.layers, joint.weights, usages, strict=True):
            problem, bases = layer(), Bases(pool, usage)
            for group in problem.groups:
                rows = bases.rows(group, joint.dtype)
                parts = (Problem.gradient if alone else _stored_gradient)(problem, rows, group)
                for blocks, part in zip(usage[group], parts, strict=True):
                    gradient[blocks] += weight * part.unflatten(0, (len(blocks), -1))
        return gradient if alone else joint.stored(gradient)

    def stored(self) -> tuple[torch.Tensor, torch.Tensor]:
        # Rows of one length in the metric give products of one size, which round well together.
        pool = self.joint.stored(self.pool) / self.pool.norm(dim=-1, keepdim=True)
        return pool.div_(pool.norm(dim=-1).mean()), self.usage.int()


class _Mix(_Form):
    def __init__(self, joint: Joint, shape: FactorShape, start: starts.Start) -> None:
        super().__init__(joint, shape, start)
        self._optimiser = torch.optim.Adam([self.usage], betas=(0.8, 0.95), eps=1e-30)

    def gradient(self, pace: float) -> torch.Tensor:
        joint, (pool, weights) = self.joint, self.stored()
        pool, gradient = pool.to(joint.dtype).requires_grad_(), torch.zeros_like(self.pool)
        slopes = []
        usages = weights.split(joint.experts)
        for layer, weight, usage in zip(joint.layers, joint.weights, usages, strict=True):
            problem = layer()
            for group in problem.groups:
                own = usage[group].clone().requires_grad_()
                with torch.enable_grad():
                    rows = Bases(pool, own, self.shape.activation).rows(slice(None), joint.dtype)
                parts = _stored_gradient(problem, rows.detach(), group)
                of_pool, slope = torch.autograd.grad(rows, (pool, own), parts)
                gradient.add_(of_pool, alpha=weight)
                slopes.append(slope)
        slope = torch.cat(slopes)
        self.usage.grad = weights * (slope - (weights * slope).sum(1, keepdim=True))
        self._optimiser.param_groups[0]["lr"] = pace * _MIXING_RATE
        self._optimiser.step()
        return joint.stored(gradient)

    def stored(self) -> tuple[torch.Tensor, torch.Tensor]:
        pool = self.joint.stored(self.pool)
        return pool * (_MIX_SPREAD / _spread(pool)), self.usage.softmax(1)


def fit_bases(
    joint: Joint,
    shape: FactorShape,
    steps: int,
    generator: torch.Generator,
    dtype: torch.dtype,
    on_step: Callable[[], None] = lambda: None,
) -> list[Bases]:
    """For each layer, on the CPU, with the pool in `dtype`."""
    kind, start = (_Mix, starts.mixed) if shape.activation else (_Select, starts.dealt)
    form = kind(joint, shape, start(joint, shape, generator))
    _descend(form, steps, 1.0, on_step)
    return form.bases(dtype)


def cluster_bases(
    joint: Joint, shape: FactorShape, generator: torch.Generator, dtype: torch.dtype
) -> list[Bases]:
    """The select form with no steps. It is exact where experts fall in kinds with a basis each."""
    return _Select(joint, shape, starts.clustered(joint, shape, generator)).bases(dtype)


def refit_bases(
    joint: Joint,
    shape: FactorShape,
    steps: int,
    start: Sequence[Bases],
    on_step: Callable[[], None] = lambda: None,
) -> list[Bases]:
    """From the bases of a similar model."""
    pool = joint.whitened(start[0].pool.to(joint.device, torch.float32))
    usage = torch.cat([each.usage for each in start]).to(joint.device)
    kind, usage = (_Mix, usage.clamp(min=1e-9).log()) if shape.activation else (_Select, usage)
    form = kind(joint, shape, (pool / _spread(pool), usage))
    _descend(form, steps, _REFIT_SHARE, on_step)
    return form.bases(start[0].pool.dtype)


def _descend(form: _Form, steps: int, share: float, on_step: Callable[[], None]) -> None:
    momentum, bases = torch.zeros_like(form.pool, dtype=torch.bfloat16), form.shape.bases
    first, last = _MOMENTUM
    for step in range(steps):
        pace = share * min(1, (1 - step / steps) / _DECAY_SHARE)
        gradient = form.gradient(pace)
        gradient /= torch.linalg.vector_norm(gradient) + 1e-30
        kept = min(last, first + (last - first) * 2 * step / steps)
        pieces = (each.tensor_split(bases) for each in (form.pool, momentum, gradient))
        for rows, past, move in zip(*pieces, strict=True):
            move.add_(past.mul_(kept).add_(move), alpha=kept)
            even = _orthogonalised(move.flatten(0, 1), form.joint.dtype).view_as(rows)
            rows.sub_(even, alpha=_RATE * pace * rows.numel() ** 0.5)
        del gradient, move  # as large as the pool
        on_step()


def _spread(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.square().mean().sqrt() + 1e-30


def _unit(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.div(torch.linalg.vector_norm(tensor) + 1e-30)


def _orthogonalised(matrix: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Evens out the singular values by Newton-Schulz iteration, as the Muon optimiser does.

    A few directions dominate the raw gradient, and Adam needs five times the steps. torch's Muon
    always computes in bf16, which is slow on most CPUs.
    """
    result = _unit(matrix).to(dtype)
    for iteration in range(3):
        gram = result @ result.mT
        if iteration == 0:
            # A tighter bound on the largest singular value than the norm, which saves two rounds.
            bound = 1.04 * torch.linalg.vector_norm(gram, dtype=torch.float32) + 1e-30
            result, gram = result / bound.sqrt(), gram / bound
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        result = torch.addmm(result, polynomial, result, beta=3.4445)
    return _unit(result.float())
