"""A layer or a file that is too large for the memory gives what a small one does."""

import pytest
import torch

import mobe_export
from mobe_converters import stacks, streaming
from mobe_converters.devices import memory_bytes
from mobe_converters.evaluation import piecewise
from mobe_converters.factoring import metric
from tests import folders, tiny
from tests.families import lookalikes
from tests.families.published import PUBLISHED


def shrink_the_memory(monkeypatch):
    """To three of the small models' expert matrices."""
    share = 3 * 4 * 96 * 40 / memory_bytes(torch.device("cpu"))
    monkeypatch.setitem(stacks._ROOM_SHARES, "cpu", share)
    monkeypatch.setitem(streaming._HELD_SHARES, "cpu", 0)


@pytest.mark.parametrize("form", [{}, {"form": "mix"}, {"share_bases": "global"}])
@pytest.mark.parametrize("variant", ["granite-wide-biased", "qwen3"])
def test_experts_in_groups_convert_as_well(variant, form, short_text, monkeypatch, tmp_path):
    source = tiny.save(tmp_path / "source", variant)
    options = {"effort": "fast", "calibration": short_text, **form}
    whole = mobe_export.convert(source, tmp_path / "whole.onnx", **options)
    shrink_the_memory(monkeypatch)
    grouped = mobe_export.convert(source, tmp_path / "grouped.onnx", **options)
    assert grouped.parameters == whole.parameters
    assert grouped.quality.kl == pytest.approx(whole.quality.kl, rel=0.1)


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3", "mixtral"])
def test_streamed_experts_give_the_held_ones_logits(name, monkeypatch, tmp_path):
    source, _ = lookalikes.save(tmp_path, PUBLISHED[name])
    mobe_export.export(source, tmp_path / "held.onnx", precision="fp32")
    shrink_the_memory(monkeypatch)
    report = mobe_export.export(source, tmp_path / "streamed.onnx", precision="fp32")
    assert report.parity.logit_error < 1e-5
    held, streamed = (tmp_path / f"{each}.onnx.data" for each in ("held", "streamed"))
    assert held.read_bytes() == streamed.read_bytes()


def test_covariances_kept_as_tokens_fit_as_well(
    granite, compressed, short_text, monkeypatch, tmp_path
):
    monkeypatch.setattr(metric, "are_few", lambda *_: True)
    mobe_export.compress(granite, tmp_path / "few", effort="fast", calibration=short_text)
    assert folders.contents(tmp_path / "few") != folders.contents(compressed)
    original = tiny.reference(granite)
    few, dense = (
        folders.divergence(original, folders.expanded(each))
        for each in (tmp_path / "few", compressed)
    )
    assert few == pytest.approx(dense, rel=0.1)


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3", "phi-3.5-moe"])
def test_a_file_run_a_layer_at_a_time_equals_the_loaded_one(name, monkeypatch, tmp_path):
    source, _ = lookalikes.save(tmp_path, PUBLISHED[name])
    out = tmp_path / "model.onnx"
    mobe_export.export(source, out, precision="int8")
    loaded = mobe_export.eval(out, against=source, tokens=512)
    monkeypatch.setattr(piecewise, "_LOADED_SHARE", 0)
    monkeypatch.setattr("mobe_runtime.decoder.Decoder.inspect", None)
    pieces = mobe_export.eval(out, against=source, tokens=512)
    assert pieces.routing == loaded.routing
    assert pieces.quality.kl == pytest.approx(loaded.quality.kl, rel=1e-3)
