"""Every kernel with its constants fixed, under the name that the launch code asks for."""

from dataclasses import dataclass, field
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

    @property
    def parameters(self) -> dict[str, Any]:
        hints = self.kernel.fn.__annotations__.items()
        return {name: hint for name, hint in hints if hasattr(hint, "code")}


_FLOATS = {"fp16": tl.float16, "bf16": tl.bfloat16, "fp32": tl.float32}
_ENCODINGS = {f"int{bits}": {"BITS": bits, "FLOATS": None} for bits in (2, 3, 4, 5, 6, 8)} | {
    name: {"BITS": kind.primitive_bitwidth, "FLOATS": kind} for name, kind in _FLOATS.items()
}


def _product(encoding: str, mixes: bool, rows: int, columns: int, blocks: int) -> Variant:
    is_wide = encoding in ("fp16", "fp32")
    constants = {
        "STAGED": tl.float32 if is_wide else tl.bfloat16,
        "MIXES": mixes,
        "ROWS": rows,
        "COLUMNS": columns,
        "BLOCKS": blocks // 2 if is_wide else blocks,
    }
    return Variant(products.multiply, _ENCODINGS[encoding] | constants, 4 if rows == 16 else 8)


def _variants() -> dict[str, Variant]:
    variants = {
        "stage": Variant(products.stage, {"COLUMNS": 256}),
        "count": Variant(routing.count),
        "place": Variant(routing.place),
        "combine": Variant(routing.combine, {"COLUMNS": 256}),
        "append": Variant(attention.append, warps=1),
        "attend_16_128": Variant(attention.attend, {"ROWS": 16, "COLUMNS": 128}),
        "attend_32_128": Variant(attention.attend, {"ROWS": 32, "COLUMNS": 128}, warps=8),
        "attend_32_256": Variant(attention.attend, {"ROWS": 32, "COLUMNS": 256}, warps=8),
        "merge": Variant(attention.merge, {"COLUMNS": 128}),
    }
    for name, encoding in _ENCODINGS.items():
        variants[f"look_up_{name}"] = Variant(products.look_up, encoding | {"COLUMNS": 256})
        variants[f"multiply_{name}_1"] = _product(name, False, rows=1, columns=32, blocks=8)
        variants[f"multiply_{name}_16"] = _product(name, False, rows=16, columns=64, blocks=4)
        variants[f"multiply_{name}_128"] = _product(name, False, rows=128, columns=64, blocks=2)
        variants[f"mix_{name}_16"] = _product(name, True, rows=16, columns=64, blocks=2)
    return variants


VARIANTS = _variants()
