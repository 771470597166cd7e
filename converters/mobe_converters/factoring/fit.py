"""Fits the `select` form to one projection of a layer's experts.

Each expert's matrix W, turned to [short, long], becomes A · B with B its blocks of the pool. The
loss is the sum of tr(G R C Rᵀ) over the residuals R = W - A · B. Given B the best A is a linear
solve, so only the pool takes gradient steps.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from mobe_converters.factoring.factors import Factors, FactorShape
from mobe_converters.factoring.metric import Metric
from mobe_converters.factoring.solve import RIDGE, factorised, ridge_solve

_RATE = 0.4  # a step's size beside the pool's, which starts at unit variance
_MOMENTUM = (0.65, 0.92)  # at the start, and from halfway
_DECAY_SHARE = 0.6  # of the steps, at the end
_START_NOISE = 0.3
_RESTORING_DAMPING = 0.015
_CPU_GROUP_ELEMENTS = 2**21  # a group of experts whose temporaries stay in the cache
_GPU_GROUP_ELEMENTS = 2**27


@dataclass(frozen=True)
class Fit:
    factors: Factors
    loss: float  # with calibration, an estimate of the KL that this matrix adds
    relative_error: float


class Problem:
    """The matrices and their metric, whitened, with the longer axis last."""

    def __init__(self, matrices: torch.Tensor, metric: Metric) -> None:
        """`matrices` are [experts, width, hidden]."""
        self._metric = metric
        self._dtype = metric.hidden.dtype
        self._along_hidden = matrices.shape[2] >= matrices.shape[1]
        limit = _GPU_GROUP_ELEMENTS if matrices.is_cuda else _CPU_GROUP_ELEMENTS
        size = max(1, limit // matrices[0].numel())
        self._groups = [slice(start, start + size) for start in range(0, len(matrices), size)]
        target = torch.cat([matrices[group].float() @ metric.colour for group in self._groups])
        self._exact = target if self._along_hidden else target.mT.contiguous()
        sides = (metric.neuron, metric.hidden)
        self._short_metric, self._long_metric = sides if self._along_hidden else sides[::-1]
        # With G's root inside the target, the steps need no G.
        shares = metric.scale / metric.scale.mean()
        self._weighted = torch.empty_like(self._exact, dtype=self._dtype)
        for group in self._groups:
            side = self._short_metric[group].to(torch.float32, copy=True)
            root = factorised(side, torch.linalg.cholesky_ex).mT
            root = (root * shares[group, None, None].sqrt()).to(self._dtype)
            self._weighted[group] = root @ self._exact[group].to(self._dtype)
        self._weighted_metric = self._weighted @ self._long_metric
        energy = sum(
            float((self._weighted[group] * self._weighted_metric[group]).float().sum())
            for group in self._groups
        )
        self.total = max(energy * float(metric.scale.mean()), 1e-30)

    def _common_rows(self, rank: int) -> torch.Tensor:
        """The orthonormal directions that matter most to all the experts together."""
        stacks = (self._weighted[group].flatten(0, 1) for group in self._groups)
        moment = sum((stack.mT @ stack).float() for stack in stacks)
        rows: torch.Tensor = torch.linalg.eigh(moment).eigenvectors[:, -rank:].mT
        return rows

    def _solve(
        self, rows: torch.Tensor, target: torch.Tensor, group: slice
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The best A for these rows B, and B · C; in the type of `rows`."""
        rows_metric = rows @ self._long_metric[group].to(rows.dtype)
        products = target[group].to(rows.dtype) @ rows_metric.mT
        return ridge_solve(products, rows_metric @ rows.mT), rows_metric

    def _loss(self, own: torch.Tensor, rows: torch.Tensor, group: slice) -> float:
        residual = torch.baddbmm(self._exact[group].to(own.dtype), own, rows, alpha=-1)
        residual = residual.to(self._dtype)
        product = (self._short_metric[group] @ residual) * (residual @ self._long_metric[group])
        return float(product.float().sum((1, 2)) @ self._metric.scale[group])

    def rough_error(self, rank: int) -> torch.Tensor:
        """With one basis and no steps: [experts, width, hidden]."""
        common = self._common_rows(rank).to(self._dtype)
        whiten = self._metric.whiten.to(self._dtype)
        errors = []
        for group in self._groups:
            target = self._exact[group].to(self._dtype)
            rows = common.expand(len(target), -1, -1).contiguous()
            error = torch.baddbmm(target, self._solve(rows, self._exact, group)[0], rows, beta=-1)
            errors.append((error if self._along_hidden else error.mT) @ whiten)
        return torch.cat(errors)

    def _gradient(self, pool: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        gradient = torch.zeros_like(pool)
        pool = pool.to(self._dtype)
        for group in self._groups:
            own, rows_metric = self._solve(pool[index[group]].flatten(1, 2), self._weighted, group)
            residual = torch.baddbmm(self._weighted_metric[group], own, rows_metric, beta=-1)
            ridge = RIDGE * own.square().sum(1)[..., None]
            parts = (own.mT @ residual).addcmul_(ridge, rows_metric)
            for blocks, part in zip(index[group], parts, strict=True):
                gradient[blocks] += part.unflatten(0, (len(blocks), -1))
        return gradient

    def fit(
        self,
        shape: FactorShape,
        steps: int,
        generator: torch.Generator,
        dtype: torch.dtype,
        on_step: Callable[[], None] = lambda: None,
    ) -> Fit:
        """The factors come back on the CPU, in `dtype`."""
        device = self._exact.device
        index = _deal_blocks(len(self._exact), shape, generator).to(device)
        pool = _starting_pool(self._common_rows(shape.rank), shape, generator)
        momentum = torch.zeros_like(pool)
        bases = shape.pool_blocks // shape.rank_blocks
        for step in range(steps):
            rate = _RATE * min(1, (1 - step / steps) / _DECAY_SHARE)
            gradient = _unit(self._gradient(pool, index))
            kept = min(
                _MOMENTUM[1], _MOMENTUM[0] + (_MOMENTUM[1] - _MOMENTUM[0]) * 2 * step / steps
            )
            momentum.mul_(kept).add_(gradient)
            direction = gradient.add_(momentum, alpha=kept)
            for rows, move in zip(
                pool.tensor_split(bases), direction.tensor_split(bases), strict=True
            ):
                even = _orthogonalised(move.flatten(0, 1), self._dtype).view_as(rows)
                rows.sub_(even, alpha=rate * rows.numel() ** 0.5)
            on_step()
        return self._finish(pool, index, dtype)

    def _restored(self, own: torch.Tensor, rows: torch.Tensor, group: slice) -> torch.Tensor:
        """Undoes the shrinking of least squares, at the price of a little more noise.

        Part of the residual is K · W, the matrix's own output scaled down. Every matrix errs that
        way, so it adds up through the model where noise cancels. (1 + K) · A gives it back.
        """
        # In fp32: a gate's outputs share one strong direction, and bf16 would lose all the others.
        target = self._exact[group]
        target_metric = target @ self._long_metric[group].float()
        gram = target_metric @ target.mT
        lost = torch.baddbmm(gram, own, rows @ target_metric.mT, alpha=-1)
        diagonal = gram.diagonal(dim1=1, dim2=2)
        typical = diagonal.median(1, keepdim=True).values
        diagonal += _RESTORING_DAMPING * (diagonal + typical) + 1e-30
        return torch.baddbmm(own, ridge_solve(lost, gram), own, alpha=self._metric.restoring)

    def _finish(self, pool: torch.Tensor, index: torch.Tensor, dtype: torch.dtype) -> Fit:
        """Leaves the whitened space, and rounds the pool."""
        stored = pool @ self._metric.whiten if self._along_hidden else pool
        # Rows of one length in the metric give products of one size, which round well together.
        stored = stored / pool.norm(dim=-1, keepdim=True)
        return self.complete((stored / stored.norm(dim=-1).mean()).to(dtype), index)

    def complete(self, stored: torch.Tensor, index: torch.Tensor) -> Fit:
        """Solves A against the pool as it is stored."""
        metric, dtype = self._metric, stored.dtype
        pool = stored.float() @ metric.colour if self._along_hidden else stored.float()
        coefficients, loss = [], 0.0
        for group in self._groups:
            rows = pool[index[group]].flatten(1, 2)
            own = self._solve(rows, self._exact, group)[0]
            if metric.restoring:
                own = self._restored(own, rows, group)
            loss += self._loss(own, rows, group)
            coefficients.append(
                (own if self._along_hidden else metric.whiten @ own).to(dtype).cpu()
            )
        factors = Factors(torch.cat(coefficients), stored.cpu(), index.int().cpu())
        return Fit(factors, loss, loss / self.total)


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


def _deal_blocks(experts: int, shape: FactorShape, generator: torch.Generator) -> torch.Tensor:
    """Position j deals the experts evenly among the blocks j, j + rank blocks, and so on."""
    positions = []
    for position in range(shape.rank_blocks):
        choices = torch.arange(position, shape.pool_blocks, shape.rank_blocks)
        positions.append(choices[torch.randperm(experts, generator=generator) % len(choices)])
    return torch.stack(positions, dim=1)


def _starting_pool(
    common: torch.Tensor, shape: FactorShape, generator: torch.Generator
) -> torch.Tensor:
    """Copies of the common rows, rotated and at unit variance, with noise to set them apart."""
    rank, long = common.shape
    rotation = torch.linalg.qr(torch.randn(rank, rank, generator=generator).to(common.device)).Q
    basis = (rotation @ common * long**0.5).unflatten(0, (shape.rank_blocks, shape.block))
    copies = basis[torch.arange(shape.pool_blocks) % shape.rank_blocks]
    noise = torch.randn(copies.shape, generator=generator).to(common.device)
    pool: torch.Tensor = copies + _START_NOISE * noise
    return pool
