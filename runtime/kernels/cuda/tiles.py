"""Reads packed matrices, whose layout docs/formats.md defines, and activations of any type."""

import triton
import triton.language as tl

TILE = tl.constexpr(32)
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
    """Hadamard's transform of each run of 32 along the last of two axes, in fp32."""
    runs = tl.reshape(values, (values.numel // TILE, TILE))
    common = tl.arange(0, TILE)[:, None] & tl.arange(0, TILE)[None, :]
    common ^= common >> 4
    common ^= common >> 2
    signs = 1.0 - 2.0 * ((common ^ common >> 1) & 1).to(tl.float32)
    if runs.shape[0] < 16:
        turned = tl.sum(runs[:, None, :] * signs[None, :, :], 2)
    else:
        turned = tl.dot(runs, signs, input_precision="tf32")
    return tl.reshape(turned, values.shape) * 0.17677669529663687


@triton.jit
def _permuted(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Each of the selector's four lowest nibbles picks one of eight bytes, or with 8 its sign."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1
    )


@triton.jit
def _from_table(
    levels: tl.tensor,
    codes: tl.tensor,
    selector: tl.tensor,
    FIRST: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """For four codes in a word, from the 2^BITS levels that begin at word FIRST of the table."""
    if BITS <= 3:
        result = _permuted(tl.load(levels + FIRST), tl.load(levels + FIRST + BITS // 3), selector)
    else:
        lower = _from_table(levels, codes, selector, FIRST, BITS - 1)
        upper = _from_table(levels, codes, selector, FIRST + 2 ** (BITS - 3), BITS - 1)
        top = codes << (8 - BITS)
        is_upper = _permuted(top, top, tl.full((), 0xBA98, tl.int32))
        result = (upper & is_upper) | (lower & ~is_upper)
    return result


@triton.jit
def _field(words: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """One field of the codes of each run of four columns, moved to its place in them."""
    quads = tl.arange(0, 8)[None, None, :]
    planes = tl.load(words + (FIRST + quads % WIDTH) * TILE)
    return (planes >> (quads // WIDTH * WIDTH) & (2**WIDTH - 1) * 0x01010101) << FIRST


@triton.jit
def _level(word: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """As the lowest byte of the float 2^23, which spares a slow conversion."""
    selector = tl.full((), 0x7650 + BYTE, tl.int32)
    biased = _permuted(word, tl.full((), 0x4B000000, tl.int32), selector)
    return biased.to(tl.float32, bitcast=True) - (2.0**23 + 128)


@triton.jit
def _integers(words: tl.tensor, levels: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    if BITS == 8:
        word = tl.load(words + tl.arange(0, 8)[None, None, :] * TILE)
    else:
        LOW: tl.constexpr = 2 if BITS < 4 else 4
        codes = _field(words, 0, LOW)
        if BITS > LOW:
            codes |= _field(words, LOW, BITS - LOW)
        pairs = codes & 0x07070707
        pairs |= pairs >> 4
        selector = _permuted(pairs, pairs, tl.full((), 0x20, tl.int32))
        word = _from_table(levels, codes, selector, 0, BITS)
    even, odd = tl.join(_level(word, 0), _level(word, 2)), tl.join(_level(word, 1), _level(word, 3))
    return tl.reshape(tl.join(even, odd), (word.shape[0], word.shape[1], TILE))


@triton.jit
def weights(
    matrix: tl.tuple,
    panel: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    BITS: tl.constexpr,
    FLOATS: tl.constexpr,
) -> tl.tensor:
    """[rows, 32 x blocks] in fp32. Integer ones stay rotated, and have no type of FLOATS."""
    tiles, scales, levels, blocks, group_shift = matrix
    panel, row, block = panel[:, None, None], row[:, None, None], block[None, :, None]
    words = tiles.to(tl.pointer_type(tl.int32)) + (panel * blocks + block) * (BITS * TILE) + row
    if BITS <= 8:
        groups = ((blocks - 1) >> group_shift) + 1
        scale = tl.load(scales + (panel * groups + (block >> group_shift)) * TILE + row)
        values = _integers(words, levels, BITS) * scale.to(tl.float32)
    elif BITS == 32:
        values = tl.load(words + tl.arange(0, TILE)[None, None, :] * TILE)
        values = values.to(tl.float32, bitcast=True)
    else:
        pairs = tl.load(words + tl.arange(0, TILE // 2)[None, None, :] * TILE)
        shorts = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
        values = shorts.to(FLOATS, bitcast=True).to(tl.float32)
    return tl.reshape(values, (row.shape[0], block.shape[1] * TILE))
