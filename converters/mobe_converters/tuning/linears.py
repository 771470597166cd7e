"""Gains on the outputs of linear modules. On their weights, they would need those gradients too."""

import torch
from torch import nn

GAIN = "_gain"  # ends the name of a matrix's gain. A gain g multiplies its output by 1 + g.


def _apply_gain(module: nn.Linear, _: object, output: torch.Tensor) -> torch.Tensor:
    product = output if module.bias is None else output - module.bias
    return torch.addcmul(output, product, module.get_buffer(f"weight{GAIN}"))


def plain_linears(layer: nn.Module) -> dict[str, nn.Linear]:
    """By name. A subclass may do anything with its weight."""
    return {name: module for name, module in layer.named_modules() if type(module) is nn.Linear}


def add_gains(layer: nn.Module) -> None:
    for module in plain_linears(layer).values():
        module.register_buffer(f"weight{GAIN}", None)
        module.register_forward_hook(_apply_gain)
