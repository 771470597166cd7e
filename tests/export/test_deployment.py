"""Files for CUDA and files in stages, run on the CPU."""

import numpy as np
import pytest
import torch

import mobe_export
import mobe_runtime
from mobe_converters.evaluation import piecewise
from mobe_export import MobeError
from tests import tiny
from tests.families import lookalikes
from tests.families.published import PUBLISHED
from tests.parity import open_session, run_in_pieces


@pytest.mark.parametrize("name", ["deepseek-v3", "gpt-oss", "qwen3-moe"])
@pytest.mark.parametrize("library", [True, False])
def test_a_file_for_cuda_gives_the_logits_of_transformers(name, library, tmp_path):
    source, values = lookalikes.save(tmp_path, PUBLISHED[name])
    mobe_export.export(source, tmp_path / "model.onnx", precision="fp32", target="cuda")
    ids = np.random.default_rng(0).integers(1, 261, (1, 20))
    session = open_session(tmp_path / "model.onnx", library)
    actual = run_in_pieces(session, ids, np.ones_like(ids), [9, 9, 1, 1])
    expected = lookalikes.reference(values)(torch.from_numpy(ids)).logits.numpy()
    # Its cache is in fp16.
    assert np.quantile(np.abs(actual - expected).max(-1), 0.9) < 2e-3 * np.ptp(expected)


@pytest.mark.parametrize("stages", [2, 5])
def test_stages_change_no_bit_and_no_file(stages, monkeypatch, tmp_path):
    source = tiny.save(tmp_path / "source", num_hidden_layers=5)
    options = {"effort": "fast", "calibration": "none", "share_bases": "global", "max_size": "2MB"}
    whole, staged = tmp_path / "whole" / "m.onnx", tmp_path / "staged" / "m.onnx"
    mobe_export.convert(source, whole, reduction=0.2, **options)
    report = mobe_export.convert(source, staged, reduction=0.2, stages=stages, **options)
    assert {file.name for file in staged.parent.iterdir()} == {"m.onnx", "m.onnx.data"}
    assert report.output_bytes <= 2_000_000
    assert len({path.with_name("m.onnx.data").read_bytes() for path in (whole, staged)}) == 1
    assert len(open_session(staged).get_outputs()) == 1 + 2 * (5 // stages)

    def logits(path, device):
        decoder = mobe_runtime.load(path, device=device).decoder
        cache = decoder.new_cache(2, 9)
        return [decoder.prefill(cache, [4, 5, 6], row=1), *decoder.step(cache, [7, 8])]

    np.testing.assert_array_equal(logits(staged, ",".join(["cpu"] * stages)), logits(whole, "cpu"))
    expected = mobe_export.eval(whole, source, tokens=256)
    assert mobe_export.eval(staged, source, tokens=256) == expected
    monkeypatch.setattr(piecewise, "_LOADED_SHARE", 0)
    assert mobe_export.eval(staged, source, tokens=256) == mobe_export.eval(
        whole, source, tokens=256
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"stages": 3}, "2 layers"), ({"stages": 0}, "--stages"), ({"target": "tpu"}, "--target")],
)
def test_a_wrong_deployment(options, cause, granite, tmp_path):
    with pytest.raises(MobeError, match=cause):
        mobe_export.export(granite, tmp_path / "model.onnx", **options)


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cpu,cpu", ""])
def test_a_wrong_device(device, exported):
    with pytest.raises(MobeError, match="--device must"):
        mobe_runtime.load(exported, device=device)


def test_bench_times_every_combination_in_a_light_process(exported):
    options = {"prompt_tokens": (4, 9), "batch": (3,), "threads": (1,), "steps": 2, "rounds": 1}
    timings = mobe_export.bench(exported, **options).timings
    assert [(each.prompt_tokens, each.batch) for each in timings] == [(4, 3), (9, 3)]
    assert all(each.decode_speed > 0 and 1e7 < each.peak_bytes < 2e8 for each in timings)
    with pytest.raises(MobeError, match="context of 128"):
        mobe_export.bench(exported)
