"""The few parameters that fine-tuning trains, and how they change a model's weights.

All are gains on rows, which rounded matrices take into their scales with no new error. A row's gain
is a product over several kinds: those that many rows share learn from far less text.
"""

import torch

from mobe_converters.checkpoints.checkpoint import Checkpoint, Tensors
from mobe_converters.checkpoints.names import HEAD_BIAS, matrix_name
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.tuning.linears import GAIN

# Each kind's step, beside the others'.
_PACES = {
    "whole": 0.67,  # one for a norm, or for a projection of all of a layer's experts
    "channels": 1.0,  # each element of a norm, and each channel that a layer's experts write
    "experts": 1.0,
    "rows": 0.67,  # each row of a matrix
}


class Adjustments:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._checkpoint, self.device = checkpoint, device
        self.parameters: Tensors = {}
        for layer in (None, *checkpoint.layers):
            for name in checkpoint.names(layer):
                if name in checkpoint.buffers or name == HEAD_BIAS or ".experts." in name:
                    continue  # no gradient reaches them
                shape = checkpoint.shapes[name]
                if len(shape) == 1:
                    self._add(name, "whole", 1, 1)
                    self._add(name, "channels", 1, *shape)
                elif layer is not None:
                    self._add(name, "rows", shape[0], 1)
        for layer in checkpoint.moe_layers:
            for projection in PROJECTIONS:
                self._add_experts(layer, projection)

    def _add(self, name: str, kind: str, *shape: int) -> None:
        self.parameters[f"{name}:{kind}"] = torch.zeros(shape, device=self.device).requires_grad_()

    def _add_experts(self, layer: int, projection: str) -> None:
        name = matrix_name(layer, projection)
        experts, out, _ = self._checkpoint.geometry.shape(projection)
        self._add(name, "whole", 1, 1)
        self._add(name, "experts", experts, 1)
        if self._pool_writes(layer, projection):
            shape = self._checkpoint.factor_shapes[name]
            if not shape.activation and not shape.shared_by:
                self._add(name, "channels", 1, out)
            return
        self._add(name, "rows", experts, out)
        if projection == "down":
            self._add(name, "channels", 1, out)

    def _pool_writes(self, layer: int, projection: str) -> bool:
        """Whether the output's rows are the pool's, so that experts cannot scale them apart."""
        is_factored = matrix_name(layer, projection) in self._checkpoint.factor_shapes
        return is_factored and not self._checkpoint.geometry.pool_first(projection)

    def gain(self, name: str, *kinds: str) -> torch.Tensor:
        """The product of those of these kinds that the matrix has."""
        result = torch.ones(1, 1, device=self.device)
        for kind in kinds:
            if (parameter := self.parameters.get(f"{name}:{kind}")) is not None:
                result = result * (1 + _PACES[kind] * parameter)
        return result

    def expert_gains(self, layer: int, projection: str) -> tuple[torch.Tensor, torch.Tensor]:
        """For the rows of the experts' own matrices, and for those of a pool that comes last."""
        name = matrix_name(layer, projection)
        if self._pool_writes(layer, projection):
            return self.gain(name, "whole", "experts"), self.gain(name, "channels")
        return self.gain(name, *_PACES), self.gain(name)

    def tensor(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """In the type of `weight`."""
        if weight.ndim == 1:
            return (weight * self.gain(name, *_PACES)[0]).to(weight.dtype)
        if f"{name}:rows" not in self.parameters:
            return weight
        # As a change, which bf16 holds more finely than a number near 1.
        return torch.addcmul(weight, weight, (self.gain(name, "rows") - 1).to(weight.dtype))

    def __call__(self, layer: int | None, tensors: Tensors) -> Tensors:
        """For `Network`. A matrix that comes with a gain stays as it is."""
        gains = {name: self.gain(name, "rows")[:, 0] for name in tensors if name + GAIN in tensors}
        if layer is not None and layer in self._checkpoint.moe_layers:
            shape, block = self._checkpoint.geometry.shape, self._checkpoint.block(layer)
            gate, up, down = (
                torch.mul(*self.expert_gains(layer, name)).expand(shape(name)[:2])
                for name in PROJECTIONS
            )
            gains[f"{block}.experts.gate_up"] = self._checkpoint.module_layout.joined(gate, up)
            gains[f"{block}.experts.down"] = down
        result = {
            name: weight if name in gains else self.tensor(name, weight)
            for name, weight in tensors.items()
        }
        return result | {
            name + GAIN: (gain - 1).to(tensors[name + GAIN].dtype) for name, gain in gains.items()
        }
