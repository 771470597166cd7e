"""Reads packed matrices, whose layout docs/formats.md defines.

Codes are read in halves of words. A half is what one thread gives the tensor cores, and at 4 bits
it is one selector for `prmt`, so a weight never moves between threads once it is widened.
"""

import triton
import triton.language as tl

TILE = tl.constexpr(32)
GROUP = tl.constexpr(8)  # blocks that share a scale
# A byte read as a bf16 is its own value times 2^-133. Scales make up this much of that.
_LIFT = tl.constexpr(2.0**100)
BF16_UNIT = tl.constexpr(2.0**33)


@triton.jit
def _permuted(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Each of the selector's four lowest nibbles picks one of eight bytes, or with 8 its sign."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.uint32, True, 1
    )


@triton.jit
def _bytes(word: tl.tensor, SELECTOR: tl.constexpr) -> tl.tensor:
    """From 4 up, the selector picks zero."""
    return _permuted(word, tl.zeros((), tl.uint32), tl.full((), SELECTOR, tl.uint32))


@triton.jit
def _multiply_add(left: tl.tensor, right: tl.tensor, added: tl.tensor) -> tl.tensor:
    """Of words that each hold two bf16."""
    return tl.inline_asm_elementwise(
        "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [left, right, added], tl.uint32, True, 1
    )


@triton.jit
def _word(table: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    """The masks share no bit. They keep it out of uniform registers, which `prmt` cannot read."""
    word = tl.load(table.to(tl.pointer_type(tl.uint32)) + tl.full((1, 1, 1), WORD, tl.int32))
    return tl.inline_asm_elementwise(
        "{.reg .b32 a, b; mov.b32 a, %lanemask_lt; mov.b32 b, %lanemask_gt; "
        "lop3.b32 $0, a, b, $1, 0xEA;}",
        "=r,r",
        [word],
        tl.uint32,
        True,
        1,
    )


@triton.jit
def _planes(
    place: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, PART: tl.constexpr
) -> tl.tensor:
    """[rows, blocks, parts]: each row's word in COUNT planes, cut into parts of that type."""
    starts, lanes, _ = place
    RUN: tl.constexpr = lanes.shape[0]
    PARTS: tl.constexpr = 32 // PART.primitive_bitwidth
    offsets = (tl.arange(0, COUNT)[:, None] + FIRST) * (TILE * PARTS) + tl.arange(0, RUN * PARTS)
    parts = tl.load(starts.to(tl.pointer_type(PART))[:, :, None, None] + offsets)
    RUNS: tl.constexpr = starts.shape[0]
    BLOCKS: tl.constexpr = starts.shape[1]
    parts = tl.permute(tl.reshape(parts, (RUNS, BLOCKS, COUNT, RUN, PARTS)), (0, 3, 1, 2, 4))
    return tl.reshape(parts, (RUNS * RUN, BLOCKS, COUNT * PARTS))


@triton.jit
def _field(place: tl.tuple, FIRST: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, blocks, 8]. The nibbles of part p are of columns 2p, 2p + 16, 2p + 1 and 2p + 17."""
    parts = _planes(place, FIRST, WIDTH, tl.uint16).to(tl.uint32)
    if WIDTH < 4:
        shifts = (tl.arange(0, 4 // WIDTH) * WIDTH)[None, None, :, None]
        # A load that never happens: Triton keeps a layout only through loads and constants.
        _, _, table = place
        shifts = tl.load(table + 0 * shifts, table.to(tl.int64) == 0, shifts).to(tl.uint32)
        parts = tl.reshape(parts[:, :, None, :] >> shifts, (parts.shape[0], parts.shape[1], 8))
        parts &= (2**WIDTH - 1) * 0x1111
    return parts


@triton.jit
def _seven_bits(table: tl.tensor, FIRST: tl.constexpr, codes: tl.tensor) -> tl.tensor:
    """Of 16 levels. A table of such bytes gives zero for a code that belongs to the other."""
    LOW: tl.constexpr = 0x7F7F7F7F
    lower = _permuted(_word(table, FIRST) & LOW, _word(table, FIRST + 1) & LOW, codes)
    upper = _permuted(_word(table, FIRST + 2) & LOW, _word(table, FIRST + 3) & LOW, codes ^ 0x8888)
    return lower | upper


@triton.jit
def _either(first: tl.tensor, second: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """Each byte by the third bit of its nibble."""
    return _permuted(first, second, choices & 0x4444 | 0x3210)


@triton.jit
def _levels(place: tl.tuple, table: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """A byte for each of `_field`'s nibbles. Only the upper half of a table has its top bit set."""
    TOPS = tl.full((), 0x80808080, tl.uint32)
    if BITS == 2:
        levels = _permuted(_word(table, 0), TOPS, _field(place, 0, 2))
    elif BITS == 3:
        codes = _field(place, 0, 2) | _field(place, 2, 1) << 2
        levels = _permuted(_word(table, 0), _word(table, 1), codes)
    elif BITS == 4:
        codes = _field(place, 0, 4)
        below = _permuted(TOPS - _word(table, 0), TOPS - _word(table, 1), codes)
        above = _permuted(_word(table, 2) - TOPS, _word(table, 3) - TOPS, codes ^ 0x8888)
        levels = TOPS + above - below
    else:
        codes, high = _field(place, 0, 4), _field(place, 4, BITS - 4)
        below, above = (
            _seven_bits(table, 0, codes),
            _seven_bits(table, 2 ** (BITS - 3), codes) | TOPS,
        )
        if BITS == 6:
            below = _either(below, _seven_bits(table, 4, codes), high << 2)
            above = _either(above, _seven_bits(table, 12, codes) | TOPS, high << 2)
        levels = _either(below, above, high << 7 - BITS)
    return levels


@triton.jit
def _level_pairs(place: tl.tuple, table: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """[rows, blocks, 16]: two columns' levels in the halves of each word."""
    if BITS == 8:
        pairs = _bytes(_planes(place, 0, 8, tl.uint16).to(tl.uint32), 0x4140)
    else:
        levels = _levels(place, table, BITS)
        pairs = tl.permute(tl.join(_bytes(levels, 0x4240), _bytes(levels, 0x4341)), (0, 1, 3, 2))
        pairs = tl.reshape(pairs, (levels.shape[0], levels.shape[1], TILE // 2))
    return pairs


@triton.jit
def _halves(pairs: tl.tensor) -> tl.tensor:
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    return tl.reshape(halves, (pairs.shape[0], pairs.shape[1], TILE))


@triton.jit
def weights(
    matrix: tl.tuple,
    panel: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    group: tl.tensor,
    RUN: tl.constexpr,
    BITS: tl.constexpr,
    FLOATS: tl.constexpr,
    WANTED: tl.constexpr,
) -> tl.tensor:
    """[rows, 32 x blocks]. Each `panel` and `row` begin a run of RUN rows.

    Integer ones have no type of FLOATS, and stay rotated. As bf16 they count in BF16_UNIT.
    """
    tiles, scales, table, blocks = matrix
    panel, row, block = panel[:, None].to(tl.int64), row[:, None], block[None, :]
    words = tiles.to(tl.pointer_type(tl.int32)) + (panel * blocks * (BITS * TILE) + row)
    place = words + block * (BITS * TILE), tl.arange(0, RUN), table
    if BITS > 8:
        values = _planes(place, 0, BITS, FLOATS).to(WANTED)
    else:
        pairs, groups = _level_pairs(place, table, BITS), tl.cdiv(blocks, GROUP)
        scales = scales + (panel * groups * TILE + row) + group[None, :] * TILE
        scale = tl.permute(tl.load(scales[:, :, None] + tl.arange(0, RUN)), (0, 2, 1))
        scale = tl.reshape(scale, (pairs.shape[0], group.shape[0], 1)).to(tl.float32)
        if WANTED.primitive_bitwidth == 16:
            both = (scale * _LIFT).to(WANTED).to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001
            lowest = _multiply_add(
                tl.full((), 0x80808080, tl.uint32), both, tl.zeros((), tl.uint32)
            )
            values = _halves(_multiply_add(pairs, both, lowest)).to(WANTED, bitcast=True)
        else:
            values = (_halves(pairs).to(WANTED) - 128) * scale
    return tl.reshape(values, (values.shape[0], values.shape[1] * TILE))
