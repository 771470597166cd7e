"""Routed experts with frozen weights, and a trainable gain on each of their outputs."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

# oneDNN compiles a kernel for each new shape, which would take a quarter of the time.
_SLOT_MULTIPLE = 16

Activate = Callable[[torch.Tensor], torch.Tensor]  # from gate's and up's products, joined


def _slots(chosen: torch.Tensor, experts: int) -> tuple[list[tuple[int, slice]], torch.Tensor]:
    """A slot is one token at one of its experts. Gives each expert's span, and each choice's slot.

    Spans are padded, with slots that have no weight.
    """
    counts = chosen.flatten().bincount(minlength=experts)
    padding = -counts % _SLOT_MULTIPLE
    ranks = chosen.flatten().argsort(stable=True).argsort().view_as(chosen)
    ends = accumulate((counts + padding).tolist(), initial=0)
    spans = [(i, slice(*span)) for i, span in enumerate(pairwise(ends)) if span[0] < span[1]]
    return spans, ranks + (padding.cumsum(0) - padding)[chosen]


class _Frozen(NamedTuple):
    gate_up: torch.Tensor  # [experts, 2 · width, hidden]
    down: torch.Tensor
    gate_up_bias: torch.Tensor | None
    activate: Activate

    def neurons(self, expert: int, inner: torch.Tensor) -> torch.Tensor:
        bias = self.gate_up_bias
        return self.activate(inner if bias is None else inner + bias[expert])


class _Pass(torch.autograd.Function):
    """By hand, an expert at a time: autograd keeps three times the memory, and scatters slowly."""

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        routing: torch.Tensor,
        gate_up_gain: torch.Tensor,
        down_gain: torch.Tensor,
        chosen: torch.Tensor,
        frozen: _Frozen,
    ) -> torch.Tensor:
        gate_up, down = frozen.gate_up, frozen.down
        spans, places = _slots(chosen, len(down))
        count, flat = spans[-1][1].stop, places.flatten()
        owners = torch.arange(len(flat), device=flat.device) // chosen.shape[1]
        tokens = flat.new_zeros(count).index_copy_(0, flat, owners)
        weights = routing.new_zeros(count).index_copy_(0, flat, routing.flatten())[:, None]
        inner = hidden.new_empty(count, gate_up.shape[1])
        outputs = hidden.new_empty(count, hidden.shape[1])
        for expert, slots in spans:
            torch.mm(hidden.index_select(0, tokens[slots]), gate_up[expert].mT, out=inner[slots])
            inner[slots].addcmul_(inner[slots], gate_up_gain[expert])
            torch.mm(frozen.neurons(expert, inner[slots]), down[expert].mT, out=outputs[slots])
            outputs[slots].addcmul_(outputs[slots], down_gain[expert])
        context.spans, context.activate = spans, frozen.activate
        context.save_for_backward(
            tokens, places, weights, inner, outputs, gate_up_gain, down_gain, *frozen[:3]
        )
        return functional.embedding_bag(places, outputs, mode="sum", per_sample_weights=routing)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tokens, places, weights, inner, outputs, *gains, gate_up, down, bias = context.saved_tensors
        frozen, gradient = _Frozen(gate_up, down, bias, context.activate), gradients[0].contiguous()
        of_inputs, of_weights = torch.empty_like(outputs), torch.empty_like(weights)
        of_gains = [torch.zeros_like(gain) for gain in gains]
        for expert, slots in context.spans:
            at_outputs = gradient.index_select(0, tokens[slots])
            effects = at_outputs * outputs[slots]
            of_weights[slots] = effects.sum(1, keepdim=True)
            of_gains[1][expert] = effects.mul_(weights[slots]).sum(0)
            at_neurons = at_outputs.addcmul_(at_outputs, gains[1][expert]) @ down[expert]
            at_neurons *= weights[slots]
            own = inner[slots].detach().requires_grad_()
            with torch.enable_grad():
                (at_inner,) = torch.autograd.grad(frozen.neurons(expert, own), own, at_neurons)
            of_gains[0][expert] = (at_inner * inner[slots]).sum(0)
            at_inner.addcmul_(at_inner, gains[0][expert])
            torch.mm(at_inner, gate_up[expert], out=of_inputs[slots])
        return (
            functional.embedding_bag(places, of_inputs, mode="sum"),
            of_weights.flatten()[places],
            # The saved outputs have their gains in them.
            *(total / (1 + gain) for total, gain in zip(of_gains, gains, strict=True)),
            None,
            None,
        )


class Experts(nn.Module):
    """Stands in for transformers' module. A gain g multiplies a matrix's output by 1 + g."""

    gate_up_proj: torch.Tensor
    down_proj: torch.Tensor
    gate_up_proj_bias: torch.Tensor | None
    down_proj_bias: torch.Tensor | None
    gate_up_gain: torch.Tensor  # [experts, 2 · width]
    down_gain: torch.Tensor

    def __init__(self, activate: Activate, transposed: bool = False) -> None:
        super().__init__()
        self._activate, self._transposed = activate, transposed
        for name in Experts.__annotations__:
            self.register_buffer(name, None)

    def forward(
        self, hidden: torch.Tensor, chosen: torch.Tensor, routing: torch.Tensor
    ) -> torch.Tensor:
        gate_up, down = self.gate_up_proj, self.down_proj
        if self._transposed:
            gate_up, down = gate_up.mT, down.mT
        frozen = _Frozen(gate_up, down, self.gate_up_proj_bias, self._activate)
        run: Callable[..., torch.Tensor] = _Pass.apply
        routing = routing.to(hidden.dtype)
        output = run(hidden, routing, self.gate_up_gain, self.down_gain, chosen, frozen)
        if self.down_proj_bias is None:
            return output
        return output + (routing[:, None] @ self.down_proj_bias[chosen])[:, 0]
