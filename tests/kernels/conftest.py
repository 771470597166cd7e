import platform

import pytest
import torch

NEEDS = {"avx512": "avx512_vnni", "avx2": "avx2", "portable": None}


@pytest.fixture(params=NEEDS)
def instruction_set(request, monkeypatch):
    feature = NEEDS[request.param]
    if feature and not torch.cpu.get_capabilities().get(feature):
        pytest.skip(f"this {platform.machine()} processor has no {feature}")
    monkeypatch.setenv("MOBE_ISA", request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
