"""Reads, turns and writes rows of activations, of any type."""

import triton
import triton.language as tl

from tiles import TILE

# ONNX's numbers for the types.
FP32, FP16, BF16 = tl.constexpr(1), tl.constexpr(10), tl.constexpr(16)


@triton.jit
def load_as(memory: tl.tensor, kind: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if kind == FP32:
        values = tl.load(memory.to(tl.pointer_type(tl.float32)) + offsets, mask, 0.0)
    elif kind == FP16:
        values = tl.load(memory.to(tl.pointer_type(tl.float16)) + offsets, mask, 0.0).to(tl.float32)
    else:
        short = tl.load(memory.to(tl.pointer_type(tl.uint16)) + offsets, mask, 0)
        values = (short.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def store_as(
    memory: tl.tensor, kind: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> None:
    if kind == FP32:
        tl.store(memory.to(tl.pointer_type(tl.float32)) + offsets, values, mask)
    elif kind == FP16:
        tl.store(memory.to(tl.pointer_type(tl.float16)) + offsets, values.to(tl.float16), mask)
    else:
        tl.store(memory.to(tl.pointer_type(tl.bfloat16)) + offsets, values.to(tl.bfloat16), mask)


@triton.jit
def rotated(values: tl.tensor) -> tl.tensor:
    """Hadamard's transform of each run of 32 along the last of two axes. It sums in fp32."""
    runs = tl.reshape(values, (values.numel // TILE, TILE))
    common = tl.arange(0, TILE)[:, None] & tl.arange(0, TILE)[None, :]
    common ^= common >> 4
    common ^= common >> 2
    signs = 1.0 - 2.0 * ((common ^ common >> 1) & 1).to(tl.float32)
    if runs.shape[0] < 16:
        turned = tl.sum(runs[:, None, :] * signs[None, :, :], 2)
    else:
        turned = tl.dot(runs, signs.to(runs.dtype), input_precision="tf32")
    return tl.reshape(turned, values.shape) * 0.17677669529663687
