import platform
import shutil

import pytest
import torch

from mobe_export.bundle import ARM_COMPILER
from tests.kernels import hosts

FEATURES = {"avx512": "avx512_vnni", "avx2": "avx2"}
PROGRAMS = {"neon": ["cmake", ARM_COMPILER, "qemu-aarch64"], "sanitized": ["cmake"]}


@pytest.fixture(params=["avx512", "avx2", "portable", "neon", "sanitized"])
def instruction_set(request, monkeypatch):
    """The last is the processor's best, under AddressSanitizer and UndefinedBehaviorSanitizer."""
    name = request.param
    if name in FEATURES and not torch.cpu.get_capabilities().get(FEATURES[name]):
        pytest.skip(f"this {platform.machine()} processor has no {FEATURES[name]}")
    if missing := [each for each in PROGRAMS.get(name, []) if not shutil.which(each)]:
        pytest.skip(f"{missing[0]} is not installed")
    monkeypatch.setattr(hosts, "harness", name if name in hosts.BUILDS else None)
    monkeypatch.setenv("MOBE_ISA", "" if name == "sanitized" else name)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
