"""A layer's frozen weights, of which each rank keeps a share until the layer runs."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from mobe_converters.checkpoints.checkpoint import Tensors
from mobe_converters.team import Team


@cache
def _mesh(team: Team) -> DeviceMesh:
    return init_device_mesh(team.device.type, (team.size,))


class ShardedLayer(nn.Module):
    """`run` gets a function that gives the whole weights, in the forward or the backward pass."""

    def __init__(self, tensors: Tensors, run: Callable[..., torch.Tensor], team: Team) -> None:
        from torch.distributed.fsdp import fully_shard  # slow to import

        super().__init__()
        self._run, self._places = run, {}
        self._small = {name: tensor for name, tensor in tensors.items() if tensor.ndim == 1}
        for name in sorted(tensors.keys() - self._small.keys()):
            place = self._places[name] = name.replace(".", "_")
            self.register_parameter(place, nn.Parameter(tensors[name].contiguous(), False))
        fully_shard(self, mesh=_mesh(team), reshard_after_forward=True)

    def _weights(self) -> Tensors:
        return self._small | {name: getattr(self, place) for name, place in self._places.items()}

    def forward(self, hidden: torch.Tensor, **arguments: Any) -> torch.Tensor:
        return self._run(self._weights, hidden, **arguments)
