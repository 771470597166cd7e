"""Whole models on ONNX Runtime's own CUDA provider."""

import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import torch

import mobe_export
import mobe_runtime
from mobe_runtime import MobeError
from tests.cuda.apart import STEPS, decoded, events_of_decoding
from tests.families import lookalikes
from tests.families.published import PUBLISHED

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
pytestmark = pytest.mark.skipif(
    "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers(),
    reason="onnxruntime-gpu is not installed",
)


@pytest.fixture(params=PUBLISHED)
def family(request, tmp_path):
    source, _ = lookalikes.save(tmp_path, PUBLISHED[request.param])
    mobe_export.export(source, tmp_path / "model.onnx", precision="int8", target="cuda")
    return tmp_path / "model.onnx"


@pytest.fixture(scope="module")
def on_stand_in(no_driver):
    with ProcessPoolExecutor(1, get_context("spawn")) as apart:
        yield lambda path, caches=1: apart.submit(events_of_decoding, path, caches).result()


def names(events):
    return [event.name for event in events]


def test_a_step_is_captured_whole_and_replayed(family, on_stand_in):
    """ONNX Runtime refuses to capture a graph that has a node with no CUDA kernel."""
    events = on_stand_in(family)
    begin, end = (names(events).index(name) for name in ("begin", "end"))
    captured, later = events[begin : end + 1], names(events[end:])
    assert not {"copy", "wait", "allocate", "load"} & set(names(captured))
    assert {"look_up_int8", "append", "combine"} <= set(names(captured))
    assert len({event.stream for event in captured}) == 1
    assert all(each.arguments["in_place"] for each in captured if each.name == "append")
    assert later.count("replay") >= STEPS - 2 and "combine" not in later


def test_the_next_cache_reuses_the_graph_and_stages_take_a_gpu_each(granite, on_stand_in, tmp_path):
    out = tmp_path / "model.onnx"
    mobe_export.export(granite, out, precision="int8", target="cuda", stages=2)
    events = on_stand_in(out, caches=3)
    assert len({event.stream for event in events if event.name == "begin"}) == 2
    assert names(events).count("begin") == 2


def test_a_file_for_the_cpu_is_refused(exported, on_stand_in):
    with pytest.raises(MobeError, match="--target cuda"):
        on_stand_in(exported)


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is here")
def test_missing_cuda_is_an_error_that_says_what_to_install(exported):
    options = ["--model", exported, "--prompt", "Hi", "--device", "cuda"]
    command = [sys.executable, "-m", "mobe_export", "generate", *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "Install" in result.stderr and not result.stdout


@needs_gpu
def test_logits_equal_the_cpus(family):
    gpu, cpu = (decoded(mobe_runtime.load(family, device=d).decoder) for d in ("cuda", "cpu"))
    assert np.median(np.abs(gpu - cpu).max(-1) / np.ptp(cpu, axis=-1)) < 0.03


@needs_gpu
def test_convert_and_generate_on_the_gpu(granite, tmp_path):
    out = tmp_path / "model.onnx"
    report = mobe_export.convert(granite, out, effort="fast", device="cuda", target="cuda")
    assert report.quality.kl < 0.1
    assert mobe_export.generate(out, "Hi", device="cuda", max_new_tokens=8)
