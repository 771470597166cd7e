"""The processes that torchrun starts for one job. They hand work over in a folder that all see."""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import cast

import torch
from torch import distributed

from mobe_converters.devices import choose_device
from mobe_runtime.errors import MobeError

_PATIENCE = timedelta(days=14)  # the others wait out the leader's stages; a death is seen at once
_CPU = torch.device("cpu")


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise MobeError(
            "Another rank has stopped. Finished layers are kept: run the same command again."
        ) from error


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: str | None, is_distributed: bool) -> Team:
        chosen = choose_device(device)
        if not is_distributed:
            return cls(chosen)
        if chosen.type == "cuda":
            if chosen.index is None:
                chosen = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
            torch.cuda.set_device(chosen)
        if not distributed.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if chosen.type == "cuda" else "gloo"
            try:
                distributed.init_process_group(backend, timeout=_PATIENCE)
            except (ValueError, RuntimeError) as error:
                raise MobeError(f"Cannot join the other ranks: {error}") from error
            atexit.register(distributed.destroy_process_group)
        return cls(chosen, distributed.get_rank(), distributed.get_world_size())

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def alone(self) -> Team:
        return Team(self.device)

    def share[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def total(self, tensor: torch.Tensor) -> torch.Tensor:
        """Over the ranks, in place."""
        if self.size > 1:
            with _talking():
                distributed.all_reduce(tensor)
        return tensor

    def wait(self) -> None:
        self.total(torch.zeros(1))

    def meet(self, work: Path) -> Path:
        """The leader has made its work folder, whose name is the job's fingerprint."""
        self.wait()
        if self.total(torch.tensor([int(not work.is_dir())])):
            raise MobeError(
                "The ranks differ in their options, or do not share a disk. Give each the same "
                "command, with --out and --work-dir on a disk that all of them see."
            )
        return work

    def from_leader[Item](self, value: Item | None = None) -> Item:
        values = [value]
        if self.size > 1:
            with _talking():
                distributed.broadcast_object_list(values, device=_CPU)
        return cast(Item, values[0])
