"""What `convert` says before it starts."""

import shutil
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import mobe_export
from mobe_converters import needs
from mobe_converters.checkpoints.shards import Shards
from mobe_converters.checkpoints.sources import open_folder
from mobe_converters.conversion import Conversion
from mobe_converters.files import folder_bytes
from mobe_converters.options import EFFORTS, CompressOptions, Effort, Storage
from mobe_converters.progress import SILENT
from mobe_converters.team import Team
from mobe_export import MobeError
from tests import tiny
from tests.progress import Recorder

pytestmark = pytest.mark.usefixtures("few_tokens")


@pytest.mark.parametrize("options", [{}, {"precision": "int8"}, {"single_pass": True}])
def test_a_conversion_stays_within_its_plan(options, tmp_path):
    source, work = tiny.save(tmp_path / "source", num_hidden_layers=4), tmp_path / "work"
    arguments, sizes = {"effort": "fast", "work_dir": work, **options}, []
    plan = mobe_export.estimate(source, tmp_path / "model.onnx", **arguments)
    progress = Recorder()
    progress.advance = lambda *_: sizes.append(folder_bytes(work))
    report = mobe_export.convert(source, tmp_path / "model.onnx", progress=progress, **arguments)
    assert (plan.parameters, plan.source_bytes) == (report.parameters, report.source_bytes)
    assert 0.8 * plan.output_bytes < report.output_bytes <= plan.output_bytes
    assert 0.4 * plan.work_bytes < max(sizes) <= plan.work_bytes
    assert any(note.startswith("Time") for note in progress.notes)


@pytest.mark.parametrize("lacking", ["memory", "disk"])
def test_what_cannot_fit_is_refused_before_any_work(lacking, granite, monkeypatch, tmp_path):
    if lacking == "memory":
        monkeypatch.setattr(needs, "memory_bytes", lambda _: 10**9)
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**5))
    (shortfall,) = mobe_export.estimate(granite, tmp_path / "model.onnx").shortfalls
    assert shortfall.startswith(f"Not enough {lacking}")
    progress = Recorder()
    with pytest.raises(MobeError, match=f"Not enough {lacking}"):
        mobe_export.convert(granite, tmp_path / "model.onnx", progress=progress)
    assert not progress.resumed and not [*tmp_path.iterdir()]


def test_a_single_pass_is_offered_only_where_it_fits(monkeypatch, tmp_path):
    source = tiny.save(tmp_path / "source", saving={"max_shard_size": "300KB"}, num_hidden_layers=8)
    monkeypatch.setattr(Shards, "missing", Shards.files)
    plan = mobe_export.estimate(source, tmp_path / "model.onnx", single_pass=True)
    needed = plan.output_bytes + plan.work_bytes
    for free in (needed, needed - 1):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: SimpleNamespace(free=free))
        (shortfall,) = mobe_export.estimate(source, tmp_path / "model.onnx").shortfalls
        assert ("--single-pass fits" in shortfall) == (free == needed)


@pytest.mark.parametrize("option", [{"max_size": "1MB"}, {"share_bases": "global"}])
def test_a_single_pass_refuses_what_needs_every_layer(option, granite, tmp_path):
    with pytest.raises(MobeError, match="--single-pass drops each layer"):
        mobe_export.convert(granite, tmp_path / "model.onnx", single_pass=True, **option)


@pytest.mark.parametrize("tokens", [256, 1280])
def test_the_counted_operations_are_those_that_torch_does(tokens, monkeypatch, tmp_path):
    """With fewer tokens than half the hidden size for each expert, and with more."""
    sizes = {"hidden_size": 448, "moe_intermediate_size": 128, "num_experts": 16}
    source = open_folder(tiny.save(tmp_path / "source", "qwen3", **sizes))
    monkeypatch.setitem(EFFORTS, "fast", Effort(tokens, steps=4))
    options = CompressOptions(effort="fast", bases=5)
    conversion = Conversion(source, options, Storage("int8"), Team(torch.device("cpu")))
    # torch does not count grouped products.
    monkeypatch.setattr(conversion.calibration, "dtype", torch.float32)
    counter = FlopCounterMode(display=False)
    counter.mod_tracker = MagicMock(parents={"Global"})  # its hooks break autograd.grad
    with counter:
        conversion.run(tmp_path, SILENT)
    counted = conversion.needs.operations()
    assert counted.fast + counted.exact == pytest.approx(counter.get_total_flops(), rel=0.1)
