"""Compiles every kernel ahead of time, and writes the C++ file that holds them. It needs no GPU."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kinds import Aligned
from variants import VARIANTS

MOST_SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # sm_86 and sm_120 take the first
_WARP = 32


def compiled(name: str, architecture: int) -> Any:
    variant = VARIANTS[name]
    hints, constants = variant.parameters, variant.constants | {"OVERLAPS": architecture == 90}
    signature = {parameter: hint.code for parameter, hint in hints.items()}
    signature |= dict.fromkeys(constants, "constexpr")
    aligned = {
        (position,): [["tt.divisibility", 16]]
        for position, hint in enumerate(hints.values())
        if issubclass(hint, Aligned)
    }
    kernel = triton.compile(
        ASTSource(
            triton.jit(variant.kernel.fn, repr=lambda _: name),
            signature,
            constants,
            aligned,
        ),
        GPUTarget("cuda", architecture, _WARP),
        {
            "num_warps": variant.warps,
            "num_stages": variant.stages,
            "enable_fp_fusion": True,
        },
    )
    if (
        kernel.metadata.global_scratch_size
        or kernel.metadata.shared > MOST_SHARED_BYTES[architecture]
    ):
        raise ValueError(f"{name} needs memory that its launch does not give.")
    return kernel


def _image(name: str, folder: Path) -> tuple[str, str]:
    """Its declarations, and its row of the table."""
    variant, older, newer = VARIANTS[name], compiled(name, 80), compiled(name, 90)
    kinds = {
        "sm80": (older, older.asm["cubin"]),
        "sm90": (newer, newer.asm["cubin"]),
        "later": (older, older.asm["ptx"].encode() + b"\0"),
    }
    declarations, codes = "", ""
    for kind, (kernel, code) in kinds.items():
        symbol = f"mobe_{name}_{kind}"
        (file := folder / symbol).write_bytes(code)
        section = f'.pushsection .rodata; .balign 16; {symbol}: .incbin "{file}"; .popsection'
        declarations += f'asm(R"({section})");\n'
        declarations += f'extern "C" [[gnu::visibility("hidden")]] const char {symbol}[];\n'
        codes += f", {{{symbol}, {kernel.metadata.shared}}}"
    shape = ", ".join(str(variant.constants.get(side, 1)) for side in ("ROWS", "COLUMNS"))
    sizes = f"{len(variant.parameters)}, {variant.warps}, {shape}"
    return declarations, f'{{"{name}", {sizes}{codes}}},\n'


def main(out: Path) -> None:
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    with ProcessPoolExecutor() as workers:
        images = [*workers.map(_image, VARIANTS, [out.parent] * len(VARIANTS))]
    declarations, rows = map("".join, zip(*images, strict=True))
    out.write_text(
        f'#include "cuda/driver.h"\n{declarations}namespace mobe::cuda {{\n'
        f"constexpr Image kTable[] = {{\n{rows}}};\n"
        "constinit const std::span<const Image> kImages = kTable;\n}\n"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
