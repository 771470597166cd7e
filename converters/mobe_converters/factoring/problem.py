"""One projection of a layer's experts, as a least-squares problem.

Each expert's matrix W, turned to [short, long], becomes A · B with B its rows from the pool. The
loss is the sum of tr(G R C Rᵀ) over the residuals R = W - A · B. Given B the best A is a linear
solve, so only the pool takes gradient steps.
"""

from dataclasses import dataclass, replace

import torch

from mobe_converters.factoring.covariances import times
from mobe_converters.factoring.factors import Bases, Factors
from mobe_converters.factoring.metric import Metric
from mobe_converters.factoring.solve import RIDGE, factorised, moment_of, ridge_solve
from mobe_converters.stacks import Room, Stack, joined, runs

_RESTORING_DAMPING = 0.015
_CPU_GROUP_ELEMENTS = 2**21  # a group of experts whose temporaries stay in the cache
_GPU_GROUP_ELEMENTS = 2**27


@dataclass(frozen=True)
class Fit:
    factors: Factors
    loss: float  # with calibration, an estimate of the KL that this matrix adds
    relative_error: float


def _groups(matrices: Stack, device: torch.device) -> list[slice]:
    limit = _GPU_GROUP_ELEMENTS if device.type == "cuda" else _CPU_GROUP_ELEMENTS
    return runs(len(matrices), limit / matrices.shape[1:].numel())


def top_rows(moment: torch.Tensor, rank: int) -> torch.Tensor:
    """The leading right singular vectors of the rows that have this second moment."""
    rows: torch.Tensor = torch.linalg.eigh(moment).eigenvectors[:, -rank:].mT
    return rows


@dataclass(frozen=True)
class Problem:
    """Whitened along the hidden axis. Every field is of tensors, so that it can wait on disk."""

    exact: Stack  # [experts, short, long], fp32
    weighted: Stack  # times G's root, so that the steps need no G
    weighted_metric: Stack  # that times C
    short_metric: Stack
    long_metric: Stack
    colour: torch.Tensor
    whiten: torch.Tensor
    scale: torch.Tensor
    restoring: torch.Tensor
    total: torch.Tensor  # the loss of leaving the matrices out

    @classmethod
    def of(cls, matrices: Stack, metric: Metric, room: Room) -> Problem:
        """`matrices` are [experts, width, hidden]."""
        dtype, (experts, width, hidden) = metric.dtype, matrices.shape
        short_metric, long_metric = (metric.neuron, metric.hidden)[:: -1 if hidden < width else 1]
        shape, shares = (experts, *sorted((width, hidden))), metric.scale / metric.scale.mean()
        exact, energies = room.empty(shape, torch.float32), []
        weighted, weighted_metric = room.empty(shape, dtype), room.empty(shape, dtype)
        for group in _groups(matrices, room.device):
            target = matrices[group].float() @ metric.colour
            exact[group] = target = target.mT if hidden < width else target
            side = short_metric[group].to(torch.float32, copy=True)
            root = factorised(side, torch.linalg.cholesky_ex).mT
            root = (root * shares[group, None, None].sqrt()).to(dtype)
            weighted[group] = target = root @ target.to(dtype)
            weighted_metric[group] = product = times(target, long_metric, group)
            energies.append((target * product).float().sum())
        return cls(
            exact,
            weighted,
            weighted_metric,
            short_metric,
            long_metric,
            metric.colour,
            metric.whiten,
            metric.scale,
            restoring=torch.tensor(metric.restoring),
            total=(torch.stack(energies).sum() * metric.scale.mean()).clamp(min=1e-30),
        )

    @property
    def groups(self) -> list[slice]:
        return _groups(self.exact, self.device)

    @property
    def device(self) -> torch.device:
        return self.scale.device

    @property
    def dtype(self) -> torch.dtype:
        return self.weighted[:0].dtype

    @property
    def along_hidden(self) -> bool:
        """Whether the pool's rows are whitened here."""
        return self.exact.shape[2] == len(self.colour)

    def moment(self) -> torch.Tensor:
        stacks = (self.weighted[group].flatten(0, 1) for group in self.groups)
        zero = self.scale.new_zeros(())
        return sum(map(moment_of, stacks), zero)

    def _solve(
        self, rows: torch.Tensor, target: torch.Tensor, group: slice
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The best A for these rows B, and B · C; in the type of `rows`."""
        rows_metric = times(rows, self.long_metric, group)
        products = target.to(rows.dtype) @ rows_metric.mT
        return ridge_solve(products, rows_metric @ rows.mT), rows_metric

    def _loss(self, residual: torch.Tensor, group: slice) -> float:
        residual = residual.to(self.dtype)
        product = (self.short_metric[group] @ residual) * times(residual, self.long_metric, group)
        return float(product.float().sum((1, 2)) @ self.scale[group])

    def rough_error(self, rank: int, room: Room) -> Stack:
        """With one basis and no steps: [experts, width, hidden]."""
        common = top_rows(self.moment(), rank).to(self.dtype)
        whiten = self.whiten.to(self.dtype)
        experts, *sides = self.exact.shape
        errors = room.empty((experts, *sides[:: 1 if self.along_hidden else -1]), self.dtype)
        for group in self.groups:
            target = self.exact[group].to(self.dtype)
            rows = common.expand(len(target), -1, -1).contiguous()
            error = torch.baddbmm(target, self._solve(rows, target, group)[0], rows, beta=-1)
            errors[group] = (error if self.along_hidden else error.mT) @ whiten
        return errors

    def gradient(self, rows: torch.Tensor, group: slice) -> torch.Tensor:
        """At these experts' whitened rows, in units of the mean `scale`."""
        own, rows_metric = self._solve(rows, self.weighted[group], group)
        residual = torch.baddbmm(self.weighted_metric[group], own, rows_metric, beta=-1)
        ridge = RIDGE * own.square().sum(1)[..., None]
        return (own.mT @ residual).addcmul_(ridge, rows_metric)

    def _restored(
        self, own: torch.Tensor, rows: torch.Tensor, target: torch.Tensor, group: slice
    ) -> torch.Tensor:
        """Undoes the shrinking of least squares, at the price of a little more noise.

        Part of the residual is K · W, the matrix's own output scaled down. Every matrix errs that
        way, so it adds up through the model where noise cancels. (1 + K) · A gives it back.
        """
        # In fp32: a gate's outputs share one strong direction, and bf16 would lose all the others.
        target_metric = times(target, self.long_metric, group)
        gram = target_metric @ target.mT
        lost = torch.baddbmm(gram, own, rows @ target_metric.mT, alpha=-1)
        diagonal = gram.diagonal(dim1=1, dim2=2)
        typical = diagonal.median(1, keepdim=True).values
        diagonal += _RESTORING_DAMPING * (diagonal + typical) + 1e-30
        return torch.baddbmm(own, ridge_solve(lost, gram), own, alpha=float(self.restoring))

    def complete(self, bases: Bases) -> Fit:
        """Solves A against the pool as it is stored. The factors are on the CPU, in its type."""
        placed = bases.to(self.device)
        # Whitening a small pool once is cheaper than whitening each expert's rows.
        at_once = not bases.activation and len(bases.pool) < bases.usage.numel()
        if self.along_hidden and at_once:
            placed = replace(placed, pool=placed.pool.float() @ self.colour)
        losses = []

        def solved(group: slice) -> list[torch.Tensor]:
            rows, target = placed.rows(group), self.exact[group]
            if self.along_hidden and not at_once:
                rows = rows @ self.colour
            own = self._solve(rows, target, group)[0]
            if self.restoring:
                own = self._restored(own, rows, target, group)
            losses.append(self._loss(torch.baddbmm(target, own, rows, alpha=-1), group))
            return [(own if self.along_hidden else self.whiten @ own).to("cpu", bases.pool.dtype)]

        factors = Factors(joined(self.groups, solved)[0], bases.to(torch.device("cpu")))
        return Fit(factors, sum(losses), sum(losses) / float(self.total))
