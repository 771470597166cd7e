"""On sm_90, a kernel starts while the one before it still runs, and must wait for its results.

What was written before that one is ready at once, provided that it waited before it let this start.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def await_previous(OVERLAPS: tl.constexpr) -> None:
    if OVERLAPS:
        cuda.gdc_wait()


@triton.jit
def start_next(OVERLAPS: tl.constexpr) -> None:
    if OVERLAPS:
        cuda.gdc_launch_dependents()


@triton.jit
def take_turn(OVERLAPS: tl.constexpr) -> None:
    await_previous(OVERLAPS)
    start_next(OVERLAPS)
