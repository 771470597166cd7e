"""These tests run on a GPU where there is one, and against the stand-in driver elsewhere."""

import pytest
import torch

from mobe_converters import cuda_ops

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def no_driver():
    if torch.cuda.is_available():
        pytest.skip("the real driver is here")


@pytest.fixture(scope="session")
def libraries(no_driver, tmp_path_factory):
    from tests.cuda.stand_in import load_libraries

    return load_libraries(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def stand_in(libraries, monkeypatch):
    from tests.cuda.stand_in import StandIn

    driver, described, new_empty = (
        StandIn(libraries, monkeypatch),
        cuda_ops._described,
        torch.Tensor.new_empty,
    )

    def watched(tensor):
        driver.buffers.extend([] if tensor is None else [tensor])
        return described(tensor)

    def poisoned(*arguments, **keywords):
        driver.buffers.append(tensor := new_empty(*arguments, **keywords))
        tensor.view(-1).view(torch.uint8).fill_(255)
        return tensor

    monkeypatch.setattr(cuda_ops, "_described", watched)
    monkeypatch.setattr(cuda_ops, "_current_stream", lambda _: 7)
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    yield driver
    driver.close()


@pytest.fixture
def gpu(request):
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    request.getfixturevalue("stand_in")
    return torch.device("cpu")
