"""Checkpoints that read as if their adjustments had been merged into them."""

from dataclasses import replace

import torch

from mobe_converters.checkpoints.checkpoint import Checkpoint, DerivedCheckpoint
from mobe_converters.checkpoints.linears import linears
from mobe_converters.checkpoints.names import matrix_place
from mobe_converters.checkpoints.rounded import RoundedCheckpoint
from mobe_converters.factoring.factors import Factors
from mobe_converters.quantising.grid import Rounded
from mobe_converters.stacks import Lazy, Stack
from mobe_converters.tuning.adjustments import Adjustments


def _scaled(weight: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return (weight * gain.cpu()).to(weight.dtype)


class MergedCheckpoint(DerivedCheckpoint):
    def __init__(self, base: Checkpoint, adjustments: Adjustments) -> None:
        super().__init__(base)
        self._base, self._adjustments = base, adjustments

    def _stored(self, weight: torch.Tensor) -> torch.Tensor:
        """Quantised matrices read as fp32, and should not be written so."""
        return weight.to(self.dtype) if self.is_quantised and weight.ndim > 1 else weight

    def tensor(self, name: str) -> torch.Tensor:
        weight = self._base.tensor(name)
        placed = weight.to(self._adjustments.device, torch.float32)
        return self._stored(self._adjustments.tensor(name, placed).to("cpu", weight.dtype))

    def usage(self, matrix: str) -> torch.Tensor:
        return self._base.usage(matrix)

    def experts(self, layer: int, projection: str) -> Stack | Factors:
        stored = self._base.experts(layer, projection)
        own, pool = self._adjustments.expert_gains(layer, projection)
        if not isinstance(stored, Factors):
            gains = own[..., None]
            return Lazy(stored.shape, lambda each: self._stored(_scaled(stored[each], gains[each])))
        bases = replace(stored.bases, pool=_scaled(stored.bases.pool, pool))
        return Factors(_scaled(stored.coefficients, own[..., None]), bases)


class MergedRounded(RoundedCheckpoint):
    """Its codes stay as they were."""

    def __init__(self, base: RoundedCheckpoint, adjustments: Adjustments) -> None:
        super().__init__(base, base.factor_shapes, base.rounded_folder)
        self._adjustments, self._exact = adjustments, MergedCheckpoint(base, adjustments)

    def tensor(self, name: str) -> torch.Tensor:
        return super().tensor(name) if name in self._places else self._exact.tensor(name)

    def rounded(self, layer: int | None, name: str) -> Rounded:
        matrix = super().rounded(layer, name)
        for linear in linears(self, layer):
            if linear.name == name:
                gains = [self._adjustments.gain(tensor, "rows") for tensor in linear.tensors]
                return matrix.times(torch.cat(gains)[:, 0])
        return matrix.times(self._adjustments.expert_gains(*matrix_place(name))[0])

    def rounded_pool(self, matrix: str) -> Rounded:
        gain = self._adjustments.expert_gains(*matrix_place(matrix))[1]
        return super().rounded_pool(matrix).times(gain[0])
