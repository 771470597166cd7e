"""One projection of a layer's experts, as a least-squares problem.

Each expert's matrix W, turned to [short, long], becomes A · B with B its rows from the pool. The
loss is the sum of tr(G R C Rᵀ) over the residuals R = W - A · B. Given B the best A is a linear
solve, so only the pool takes gradient steps.
"""

from dataclasses import dataclass, replace

import torch

from mobe_converters.factoring.factors import Bases, Factors
from mobe_converters.factoring.metric import Metric
from mobe_converters.factoring.solve import RIDGE, factorised, ridge_solve

_RESTORING_DAMPING = 0.015
_CPU_GROUP_ELEMENTS = 2**21  # a group of experts whose temporaries stay in the cache
_GPU_GROUP_ELEMENTS = 2**27


@dataclass(frozen=True)
class Fit:
    factors: Factors
    loss: float  # with calibration, an estimate of the KL that this matrix adds
    relative_error: float


def _groups(matrices: torch.Tensor) -> list[slice]:
    limit = _GPU_GROUP_ELEMENTS if matrices.is_cuda else _CPU_GROUP_ELEMENTS
    size = max(1, limit // matrices[0].numel())
    return [slice(start, start + size) for start in range(0, len(matrices), size)]


def top_rows(moment: torch.Tensor, rank: int) -> torch.Tensor:
    """The leading right singular vectors of the rows that have this second moment."""
    rows: torch.Tensor = torch.linalg.eigh(moment).eigenvectors[:, -rank:].mT
    return rows


@dataclass(frozen=True)
class Problem:
    """Whitened along the hidden axis. Every field is a tensor, so that it can wait on disk."""

    exact: torch.Tensor  # [experts, short, long], fp32
    weighted: torch.Tensor  # times G's root, so that the steps need no G
    weighted_metric: torch.Tensor  # that times C
    short_metric: torch.Tensor
    long_metric: torch.Tensor
    colour: torch.Tensor
    whiten: torch.Tensor
    scale: torch.Tensor
    restoring: torch.Tensor
    total: torch.Tensor  # the loss of leaving the matrices out

    @classmethod
    def of(cls, matrices: torch.Tensor, metric: Metric) -> "Problem":
        """`matrices` are [experts, width, hidden]."""
        dtype, groups = metric.hidden.dtype, _groups(matrices)
        exact = torch.cat([matrices[group].float() @ metric.colour for group in groups])
        short_metric, long_metric = metric.neuron, metric.hidden
        if matrices.shape[2] < matrices.shape[1]:
            exact, short_metric, long_metric = exact.mT.contiguous(), long_metric, short_metric
        shares = metric.scale / metric.scale.mean()
        weighted = torch.empty_like(exact, dtype=dtype)
        for group in groups:
            side = short_metric[group].to(torch.float32, copy=True)
            root = factorised(side, torch.linalg.cholesky_ex).mT
            root = (root * shares[group, None, None].sqrt()).to(dtype)
            weighted[group] = root @ exact[group].to(dtype)
        weighted_metric = weighted @ long_metric
        energies = [(weighted[group] * weighted_metric[group]).float().sum() for group in groups]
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
        return _groups(self.exact)

    @property
    def dtype(self) -> torch.dtype:
        return self.weighted.dtype

    @property
    def along_hidden(self) -> bool:
        """Whether the pool's rows are whitened here."""
        return self.exact.shape[2] == len(self.colour)

    def moment(self) -> torch.Tensor:
        stacks = (self.weighted[group].flatten(0, 1) for group in self.groups)
        zero = self.exact.new_zeros(())
        return sum(((stack.mT @ stack).float() for stack in stacks), zero)

    def _solve(
        self, rows: torch.Tensor, target: torch.Tensor, group: slice
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The best A for these rows B, and B · C; in the type of `rows`."""
        rows_metric = rows @ self.long_metric[group].to(rows.dtype)
        products = target[group].to(rows.dtype) @ rows_metric.mT
        return ridge_solve(products, rows_metric @ rows.mT), rows_metric

    def _loss(self, own: torch.Tensor, rows: torch.Tensor, group: slice) -> float:
        residual = torch.baddbmm(self.exact[group].to(own.dtype), own, rows, alpha=-1)
        residual = residual.to(self.dtype)
        product = (self.short_metric[group] @ residual) * (residual @ self.long_metric[group])
        return float(product.float().sum((1, 2)) @ self.scale[group])

    def rough_error(self, rank: int) -> torch.Tensor:
        """With one basis and no steps: [experts, width, hidden]."""
        common = top_rows(self.moment(), rank).to(self.dtype)
        whiten = self.whiten.to(self.dtype)
        errors = []
        for group in self.groups:
            target = self.exact[group].to(self.dtype)
            rows = common.expand(len(target), -1, -1).contiguous()
            error = torch.baddbmm(target, self._solve(rows, self.exact, group)[0], rows, beta=-1)
            errors.append((error if self.along_hidden else error.mT) @ whiten)
        return torch.cat(errors)

    def gradient(self, rows: torch.Tensor, group: slice) -> torch.Tensor:
        """At these experts' whitened rows, in units of the mean `scale`."""
        own, rows_metric = self._solve(rows, self.weighted, group)
        residual = torch.baddbmm(self.weighted_metric[group], own, rows_metric, beta=-1)
        ridge = RIDGE * own.square().sum(1)[..., None]
        return (own.mT @ residual).addcmul_(ridge, rows_metric)

    def _restored(self, own: torch.Tensor, rows: torch.Tensor, group: slice) -> torch.Tensor:
        """Undoes the shrinking of least squares, at the price of a little more noise.

        Part of the residual is K · W, the matrix's own output scaled down. Every matrix errs that
        way, so it adds up through the model where noise cancels. (1 + K) · A gives it back.
        """
        # In fp32: a gate's outputs share one strong direction, and bf16 would lose all the others.
        target = self.exact[group]
        target_metric = target @ self.long_metric[group].float()
        gram = target_metric @ target.mT
        lost = torch.baddbmm(gram, own, rows @ target_metric.mT, alpha=-1)
        diagonal = gram.diagonal(dim1=1, dim2=2)
        typical = diagonal.median(1, keepdim=True).values
        diagonal += _RESTORING_DAMPING * (diagonal + typical) + 1e-30
        return torch.baddbmm(own, ridge_solve(lost, gram), own, alpha=float(self.restoring))

    def complete(self, bases: Bases) -> Fit:
        """Solves A against the pool as it is stored. The factors are on the CPU, in its type."""
        placed = bases.to(self.exact.device)
        # Whitening a small pool once is cheaper than whitening each expert's rows.
        at_once = not bases.activation and len(bases.pool) < bases.usage.numel()
        if self.along_hidden and at_once:
            placed = replace(placed, pool=placed.pool.float() @ self.colour)
        coefficients, loss = [], 0.0
        for group in self.groups:
            rows = placed.rows(group)
            if self.along_hidden and not at_once:
                rows = rows @ self.colour
            own = self._solve(rows, self.exact, group)[0]
            if self.restoring:
                own = self._restored(own, rows, group)
            loss += self._loss(own, rows, group)
            own = own if self.along_hidden else self.whiten @ own
            coefficients.append(own.to(bases.pool.dtype).cpu())
        factors = Factors(torch.cat(coefficients), bases.to(torch.device("cpu")))
        return Fit(factors, loss, loss / float(self.total))
