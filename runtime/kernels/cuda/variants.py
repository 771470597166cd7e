"""Every kernel with its constants fixed, under the name that the launch code asks for."""

from dataclasses import dataclass, field
from itertools import product
from typing import Any

import triton.language as tl

import attention
import products
import routing


@dataclass(frozen=True)
class Variant:
    kernel: Any
    constants: dict[str, Any] = field(default_factory=dict)
    warps: int = 4
    stages: int = 2

    @property
    def parameters(self) -> dict[str, Any]:
        hints = self.kernel.fn.__annotations__.items()
        return {name: hint for name, hint in hints if hasattr(hint, "code")}


_FLOATS = {"fp16": tl.float16, "bf16": tl.bfloat16, "fp32": tl.float32}
_ENCODINGS = {f"int{bits}": {"BITS": bits, "FLOATS": None} for bits in (2, 3, 4, 5, 6, 8)} | {
    name: {"BITS": kind.primitive_bitwidth, "FLOATS": kind} for name, kind in _FLOATS.items()
}


# By a tile's slots: its columns, its blocks at a time, its warps, and the steps that load at once.
_TILES = {8: (32, 8, 2, 4), 32: (64, 4, 4, 3), 128: (128, 2, 4, 3)}


def _product(encoding: str, kind: str, rows: int) -> Variant:
    columns, blocks, warps, stages = _TILES[rows]
    is_wide = encoding in ("fp16", "fp32")
    if kind == "mix":
        blocks, stages = 2, 2
    elif is_wide or encoding == "bf16":
        blocks = min(blocks, 4)  # for shared memory's sake
    constants = {
        "STAGED": tl.float32 if is_wide else tl.bfloat16,
        "MIXES": kind == "mix",
        "GATHERS": kind == "gather",
        "ROWS": rows,
        "COLUMNS": columns,
        "BLOCKS": blocks // 2 if is_wide else blocks,
    }
    # A gathered block's index takes half of the stages.
    stages = 2 * stages - 1 if kind == "gather" else stages
    return Variant(products.multiply, _ENCODINGS[encoding] | constants, warps, stages)


def _attention(rows: int, columns: int, keys: int, is_deep: bool, warps: int = 4) -> Variant:
    constants = {"ROWS": rows, "COLUMNS": columns, "KEYS": keys, "IS_DEEP": is_deep}
    return Variant(attention.attend, constants, warps, stages=3 if is_deep else 2)


def _variants() -> dict[str, Variant]:
    variants = {
        "stage": Variant(products.stage, {"COLUMNS": 1024}),
        "count": Variant(routing.count, warps=16),
        "place": Variant(routing.place, warps=16),
        "combine": Variant(routing.combine, {"ROWS": 8, "COLUMNS": 1024}),
        "append": Variant(attention.append, warps=1),
        "attend_few": _attention(16, 128, 64, False),
        "attend_many": _attention(64, 128, 32, False),
        "attend_deep": _attention(32, 256, 64, True, warps=8),
        "merge": Variant(attention.merge, {"ROWS": 16, "COLUMNS": 128}, warps=2),
    }
    for name, encoding in _ENCODINGS.items():
        variants[f"look_up_{name}"] = Variant(products.look_up, encoding | {"COLUMNS": 256})
        variants[f"mix_{name}_32"] = _product(name, "mix", 32)
        for kind, rows in product(("multiply", "gather"), _TILES):
            variants[f"{kind}_{name}_{rows}"] = _product(name, kind, rows)
    return variants


VARIANTS = _variants()
