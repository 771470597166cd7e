"""How an expert makes its neurons from gate's and up's products."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional


@dataclass(frozen=True)
class Gating:
    activate: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    biases: torch.Tensor | None = None  # [experts, 2, width]

    def vectors(
        self, expert: int, gate: torch.Tensor, up: torch.Tensor, at_neurons: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """The gradients at gate's and up's outputs, and down's input."""
        if self.biases is not None:
            gate, up = gate + self.biases[expert, 0].to(gate), up + self.biases[expert, 1].to(up)
        with torch.enable_grad():
            products = [each.detach().requires_grad_() for each in (gate, up)]
            neurons = self.activate(*products)
        at_gate, at_up = torch.autograd.grad(neurons, products, at_neurons)
        return {"gate": at_gate, "up": at_up, "down": neurons.detach()}


SILU_GATING = Gating(lambda gate, up: functional.silu(gate) * up)
