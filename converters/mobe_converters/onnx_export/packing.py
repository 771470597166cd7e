"""Matrices to the tiled layout that the kernels and the function bodies read.

A matrix [..., rows, columns] is padded with zeros to whole tiles of 32 by 32, and becomes
[..., row tile, column tile, bits, 32 rows, L], where L values make four bytes. A row's L
neighbours are what one lane of a dot-product instruction takes, on x86, Arm and tensor cores.
Narrow codes share the bytes of those lanes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.linears import Linear
from mobe_converters.checkpoints.names import matrix_name
from mobe_converters.checkpoints.rounded import RoundedCheckpoint
from mobe_converters.devices import float_dtype
from mobe_converters.factoring.factors import Factors
from mobe_converters.options import DTYPES
from mobe_converters.quantising.grid import Rounded, padded
from mobe_converters.quantising.rounding import round_matrices
from mobe_converters.stacks import Room, Stack, joined
from mobe_runtime.contract import TILE

# A code's fields, from its lowest bits. A field of n bits takes n of a tile's planes.
FIELDS = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


@dataclass(frozen=True)
class Packed:
    weight: torch.Tensor
    scale: torch.Tensor | None  # [..., row tile, group, 32 rows] in fp16, for integer weights
    encoding: str  # a floating-point precision, or int2 to int8


@dataclass(frozen=True)
class PackedProjection:
    own: Packed
    pool: Callable[[], Packed] | None = None  # a shared one is packed for its first user alone
    usage: torch.Tensor | None = None
    activation: str | None = None  # of the mix form
    owner: str | None = None  # the matrix that a shared pool is stored with


def integer_bits(encoding: str) -> int | None:
    return None if encoding in DTYPES else int(encoding.removeprefix("int"))


def _tiled(matrix: torch.Tensor) -> torch.Tensor:
    lane = 4 // matrix.element_size()
    split: torch.Tensor = matrix.unflatten(-1, (-1, TILE // lane, lane)).unflatten(-4, (-1, TILE))
    return split.movedim(-4, -2)


def pack_rounded(matrix: Rounded) -> Packed:
    codes, planes = _tiled(matrix.codes), []
    for width in FIELDS[matrix.bits]:
        places = (codes & (2**width - 1)).split(width, -3)
        plane = places[0].clone()
        for place, part in enumerate(places[1:], 1):
            plane |= part << place * width
        planes.append(plane)
        codes = codes >> width % 8
    scale = matrix.scale.unflatten(-2, (-1, TILE)).mT
    return Packed(torch.cat(planes, -3), scale, f"int{matrix.bits}")


def _by_groups(shape: torch.Size, pack_group: Callable[[slice], Packed]) -> Packed:
    """Of a stack of that shape."""
    encodings = set()

    def parts(group: slice) -> list[torch.Tensor]:
        packed = pack_group(group)
        encodings.add(packed.encoding)
        return [each for each in (packed.weight, packed.scale) if each is not None]

    weight, *scale = joined(Room().groups(shape), parts)
    return Packed(weight, scale[0] if scale else None, encodings.pop())


def _pack_stack(stack: Stack, encoding: str) -> Packed:
    return _by_groups(stack.shape, lambda group: pack(stack[group], encoding))


def pack(matrix: torch.Tensor, encoding: str) -> Packed:
    """Each weight goes to its nearest value."""
    if bits := integer_bits(encoding):
        rounded = round_matrices(matrix.reshape(-1, *matrix.shape[-2:]), bits)
        return pack_rounded(rounded.single() if matrix.ndim == 2 else rounded)
    return Packed(_tiled(padded(padded(matrix.to(float_dtype(encoding)), -1), -2)), None, encoding)


def pack_projection(stored: Stack | Factors, pool_first: bool, encoding: str) -> PackedProjection:
    if not isinstance(stored, Factors):
        return PackedProjection(_pack_stack(stored, encoding))
    own, pool = stored.matrices(pool_first)
    bases = stored.bases
    return PackedProjection(
        _pack_stack(own, encoding), partial(pack, pool, encoding), bases.usage, bases.activation
    )


def _pack_pool(checkpoint: RoundedCheckpoint, matrix: str) -> Packed:
    return pack_rounded(checkpoint.rounded_pool(matrix))


class Packer:
    """A checkpoint's matrices: as it has them rounded, or else all at `precision`."""

    def __init__(self, checkpoint: Checkpoint, precision: str) -> None:
        self._checkpoint, self._precision = checkpoint, precision
        self.is_floating = precision in DTYPES

    def linear(self, layer: int | None, linear: Linear) -> Packed:
        if isinstance(self._checkpoint, RoundedCheckpoint):
            return pack_rounded(self._checkpoint.rounded(layer, linear.name))
        return pack(linear.weight(self._checkpoint), self._precision)

    def heads(self, matrices: torch.Tensor) -> Packed:
        """One for each head, as one matrix. They are small, and get 8 bits at least."""
        precision = self._precision if self.is_floating else "int8"
        return pack(padded(matrices, -2).flatten(0, 1), precision)

    def projection(self, layer: int, projection: str) -> PackedProjection:
        checkpoint, name = self._checkpoint, matrix_name(layer, projection)
        shape = checkpoint.factor_shapes.get(name)
        if isinstance(checkpoint, RoundedCheckpoint):
            own = checkpoint.rounded(layer, name)
            packed = PackedProjection(
                _by_groups(own.codes.shape, lambda group: pack_rounded(own.part(group)))
            )
            if shape:
                pool = partial(_pack_pool, checkpoint, name)
                packed = PackedProjection(
                    packed.own, pool, checkpoint.usage(name), shape.activation
                )
        else:
            pool_first = checkpoint.geometry.pool_first(projection)
            stored = checkpoint.experts(layer, projection)
            packed = pack_projection(stored, pool_first, self._precision)
        return replace(packed, owner=shape.owner(name) if shape else None)
