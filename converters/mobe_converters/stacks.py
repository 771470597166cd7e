"""One matrix for each of a layer's experts, which need not all be in memory at once."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from mobe_converters.devices import memory_bytes
from mobe_runtime.errors import MobeError

# Of a device's memory, for one stack. A CPU reads larger ones back cheaply, from the page cache.
_ROOM_SHARES = {"cpu": 1 / 64, "cuda": 1 / 10}
_CPU = torch.device("cpu")


class Lazy:
    """Indexes along its first axis as a tensor does, but makes only what is asked for."""

    def __init__(self, shape: Sequence[int], make: Callable[[slice], torch.Tensor]) -> None:
        self.shape, self._make = torch.Size(shape), make

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, chosen: int | slice) -> torch.Tensor:
        if isinstance(chosen, int):
            return self._make(slice(chosen, chosen + 1))[0]
        return self._make(slice(*chosen.indices(len(self))))

    def __iter__(self) -> Iterator[torch.Tensor]:
        return map(self.__getitem__, range(len(self)))

    @property
    def mT(self) -> Lazy:
        count, rows, columns = self.shape
        return Lazy((count, columns, rows), lambda chosen: self[chosen].mT)


Stack = torch.Tensor | Lazy


class Spilled(Lazy):
    """In a file with no name, which goes when the stack does, or the process."""

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, folder: Path | None
    ) -> None:
        file = self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        size = self._matrix_bytes = math.prod(shape[1:]) * dtype.itemsize
        self._dtype = dtype

        def read(chosen: slice) -> torch.Tensor:
            experts = range(shape[0])[chosen]
            matrices = torch.empty(len(experts), *shape[1:], dtype=dtype, pin_memory=device != _CPU)
            for expert, matrix in zip(experts, matrices, strict=True):
                file.seek(expert * size)
                file.readinto(matrix.view(torch.uint8).numpy().data)
            return matrices.to(device)

        super().__init__(shape, read)

    def __del__(self) -> None:
        self._file.close()

    def __setitem__(self, chosen: int | slice, matrices: torch.Tensor) -> None:
        self._file.seek((chosen if isinstance(chosen, int) else chosen.start) * self._matrix_bytes)
        data = matrices.to(self._dtype).contiguous().cpu().view(torch.uint8).numpy().data
        try:
            self._file.write(data)
        except OSError as error:
            raise MobeError(f"Cannot write to the work folder: {error.strerror}.") from error


def runs(count: int, size: float) -> list[slice]:
    """Of `size` each, or of one."""
    step = max(1, int(min(size, count)))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


@dataclass(frozen=True)
class Room:
    """Where stacks go: on the device if they are small, or else in `folder`."""

    device: torch.device = _CPU
    folder: Path | None = None

    @property
    def stack_bytes(self) -> float:
        return _ROOM_SHARES[self.device.type] * memory_bytes(self.device)

    def fits(self, shape: Sequence[int], dtype: torch.dtype) -> bool:
        return math.prod(shape) * dtype.itemsize <= self.stack_bytes

    def groups(self, shape: Sequence[int]) -> list[slice]:
        """Runs of a stack's experts, each of which fits in fp32."""
        return runs(shape[0], self.stack_bytes / (4 * math.prod(shape[1:])))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | Spilled:
        if self.fits(shape, dtype):
            return torch.empty(shape, dtype=dtype, device=self.device)
        return Spilled(shape, dtype, self.device, self.folder)

    def placed(self, stack: Stack) -> Stack:
        """On the device: now, or if it is large, a part at a time."""
        if self.fits(stack.shape, torch.float32):
            return stack[:].to(self.device)
        return Lazy(stack.shape, lambda chosen: stack[chosen].to(self.device))


def mapped(stack: Stack, change: Callable[[torch.Tensor], torch.Tensor]) -> Lazy:
    """`change` keeps the shape."""
    return Lazy(stack.shape, lambda chosen: change(stack[chosen]))


def joined(
    groups: Sequence[slice], make: Callable[[slice], Sequence[torch.Tensor]]
) -> Sequence[torch.Tensor]:
    """Each of `make`'s results over all the groups, without holding them twice."""
    if len(groups) == 1:
        return make(groups[0])
    wholes: list[torch.Tensor] = []
    for group in groups:
        parts = make(group)
        wholes = wholes or [part.new_empty(groups[-1].stop, *part.shape[1:]) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[group] = part
    return wholes


def gathered(stack: Stack, dtype: torch.dtype | None = None) -> torch.Tensor:
    """All of it."""
    return joined(Room().groups(stack.shape), lambda group: [stack[group].to(dtype=dtype)])[0]
