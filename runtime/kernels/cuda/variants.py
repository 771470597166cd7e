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
    stages: int = 2
    registers: int | None = None

    @property
    def parameters(self) -> dict[str, Any]:
        hints = self.kernel.fn.__annotations__.items()
        return {name: hint for name, hint in hints if hasattr(hint, "code")}


_FLOATS = {"fp16": tl.float16, "bf16": tl.bfloat16, "fp32": tl.float32}
_ENCODINGS = {f"int{bits}": {"BITS": bits, "FLOATS": None} for bits in (2, 3, 4, 5, 6, 8)} | {
    name: {"BITS": kind.primitive_bitwidth, "FLOATS": kind} for name, kind in _FLOATS.items()
}


def _product(
    encoding: str,
    role: str,
    rows: int,
    columns: int,
    blocks: int,
    warps: int,
    stages: int,
    run: int = 32,
    ahead: int = 0,
    registers: int | None = None,
) -> Variant:
    is_wide = encoding in ("fp16", "fp32")
    constants = {
        "STAGED": tl.float32 if is_wide else tl.bfloat16,
        "MIXES": role == "mix",
        "GATHERS": role == "gather",
        "ROWS": rows,
        "COLUMNS": columns,
        "BLOCKS": blocks // 2 if is_wide else blocks,
        "RUN": run,
        "AHEAD": ahead,
    }
    return Variant(products.multiply, _ENCODINGS[encoding] | constants, warps, stages, registers)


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
        for role in ("multiply", "gather"):
            variants[f"{role}_{name}_8"] = _product(name, role, 8, 64, 4, 4, 3)
            variants[f"{role}_{name}_32"] = _product(name, role, 32, 64, 4, 4, 3)
            variants[f"{role}_{name}_128"] = _product(name, role, 128, 128, 2, 8, 3)
        variants[f"mix_{name}_32"] = _product(name, "mix", 32, 64, 2, 4, 2)
    return variants


VARIANTS = _variants()
