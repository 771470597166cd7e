"""Where torch computes, and in which type."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from torch.utils import deterministic as memory

from mobe_converters.options import DTYPES
from mobe_runtime.errors import MobeError

_CONTAINER_MEMORY = Path("/sys/fs/cgroup/memory.max")


def choose_device(name: str | None) -> torch.device:
    """The named device, or a GPU where there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise MobeError(f"--device must be cpu, cuda or cuda:N, not {name!r}.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise MobeError(
            f"--device {name}: torch {torch.__version__} sees {torch.cuda.device_count()} "
            "CUDA devices. Install a CUDA build of torch, or pass --device cpu."
        )
    return device


@cache
def memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _CONTAINER_MEMORY.read_text().strip() if _CONTAINER_MEMORY.exists() else ""
    return min(physical, int(limit)) if limit.isdigit() else physical


def float_dtype(name: str) -> torch.dtype:
    """`name` is one of `DTYPES`."""
    dtype: torch.dtype = getattr(torch, DTYPES[name])
    return dtype


def fast_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the hardware multiplies it; elsewhere it is several times slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


def multiplies_slowly(tensor: torch.Tensor) -> bool:
    """Whether its products take long enough to be worth splitting up."""
    return tensor.is_cpu and tensor.dtype == torch.float32


@contextmanager
def deterministic() -> Iterator[None]:
    """Scattered sums otherwise depend on how threads interleave, and so would the result."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    fill = memory.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True, warn_only=True)
    memory.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        memory.fill_uninitialized_memory = fill  # type: ignore[attr-defined]
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
