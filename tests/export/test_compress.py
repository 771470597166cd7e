import json
import math
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import mobe_export
from mobe_converters.checkpoints.store import TensorStore
from mobe_converters.layer_loop import LayerLoop
from tests import tiny
from tests.folders import contents, divergence, expanded, stored_tensors
from tests.progress import Killed, Recorder

pytestmark = pytest.mark.usefixtures("few_tokens")


@pytest.mark.parametrize("variant", tiny.VARIANTS)
@pytest.mark.parametrize("reduction", [0, 0.03, 0.25])
def test_the_files_hold_that_many_fewer_parameters(variant, reduction, tmp_path):
    source = tiny.save(tmp_path / "source", variant)
    report = mobe_export.compress(
        source, tmp_path / "out", reduction=reduction, effort="fast", calibration="none"
    )
    before, after = (
        sum(t.numel() for t in stored_tensors(folder).values() if t.is_floating_point())
        for folder in (source, tmp_path / "out")
    )
    assert (report.original_parameters, report.parameters) == (before, after)
    assert math.isclose(1 - after / before, reduction, abs_tol=0.005)


def test_calibration_gives_a_closer_model_than_none(granite, compressed, tmp_path):
    mobe_export.compress(granite, tmp_path / "blind", effort="fast", calibration="none")
    original, blind = tiny.reference(granite), expanded(tmp_path / "blind")
    assert divergence(original, expanded(compressed)) < divergence(original, blind)


def test_the_checkpoint_has_a_version_a_record_and_bases_of_their_own(compressed, granite):
    config = json.loads((compressed / "config.json").read_text())
    assert config["format_version"] == 1
    assert config["record"]["source"]["name"] == granite.name
    options = {"reduction": 0.25, "effort": "fast", "calibration": "calibration.txt", "seed": 0}
    assert config["record"]["options"] == options | {"form": "select", "share_bases": "layer"}
    for file in compressed.glob("*.safetensors"):
        assert {name.startswith("bases") for name in load_file(file)} == {file.name[0] == "b"}
    assert any(compressed.glob("bases-*"))


@pytest.mark.parametrize("variant", ["granite", "qwen3"])
def test_expanding_an_unfactored_checkpoint_restores_every_tensor(variant, tmp_path):
    source = tiny.save(tmp_path / "source", variant, torch.bfloat16)
    mobe_export.compress(source, tmp_path / "mobe", reduction=0)
    mobe_export.expand(tmp_path / "mobe", tmp_path / "plain")
    torch.testing.assert_close(
        stored_tensors(tmp_path / "plain"), stored_tensors(source), rtol=0, atol=0
    )


def test_expand_rounds_only_when_asked(compressed, tmp_path):
    mobe_export.expand(compressed, tmp_path / "plain", dtype="bf16")
    assert {t.dtype for t in stored_tensors(tmp_path / "plain").values()} == {torch.bfloat16}
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "plain").dtype == torch.bfloat16


def test_the_seed_decides_the_result_and_each_layer_reports_its_error(granite, tmp_path):
    progress = Recorder()
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        mobe_export.compress(granite, tmp_path / name, effort="fast", seed=seed, progress=progress)
    a, b, c = (contents(tmp_path / name) for name in "abc")
    assert a == b
    assert a["bases-00000.safetensors"] != c["bases-00000.safetensors"]
    assert sum("error" in note and "%" in note for note in progress.notes) == 6
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "c"]


def test_a_stop_at_any_change_to_the_disk_resumes_to_the_same_bytes(granite, tmp_path, monkeypatch):
    mobe_export.compress(granite, tmp_path / "whole", effort="fast")
    remaining = math.inf

    def stopping(operation):
        def wrapper(path, *arguments, **keywords):
            nonlocal remaining
            remaining -= not path.name.endswith(".lock")
            if remaining == 0:
                remaining = math.inf
                raise Killed
            return operation(path, *arguments, **keywords)

        return wrapper

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(Path, name, stopping(getattr(Path, name)))
    resumed = set()
    for stop in count(1):
        out, progress, remaining = tmp_path / str(stop), Recorder(), stop
        try:
            mobe_export.compress(granite, out, effort="fast")
            break
        except Killed:
            if not out.exists():
                mobe_export.compress(granite, out, effort="fast", progress=progress)
        assert contents(out) == contents(tmp_path / "whole"), stop
        resumed |= {stage for stage, done in progress.resumed.items() if done}
    assert resumed == {"Calibrating, forward", "Calibrating, backward", "Planning", "Fitting"}


def test_reading_the_next_layer_meanwhile_changes_nothing(
    granite, compressed, short_text, monkeypatch, tmp_path
):
    read, read_ahead = [], TensorStore.read_ahead
    monkeypatch.setattr(LayerLoop, "_reads_ahead", True)
    monkeypatch.setattr(
        TensorStore, "read_ahead", lambda *call: read.append((call[1], read_ahead(*call)))
    )
    mobe_export.compress(granite, tmp_path / "out", effort="fast", calibration=short_text)
    assert read == [(1, None)] and contents(tmp_path / "out") == contents(compressed)


def test_a_killed_process_resumes(granite, compressed, short_text, tmp_path):
    out = tmp_path / "mobe"
    program = """if True:
        import os, signal, sys, mobe_export
        class Killer(mobe_export.Progress):
            def note(self, message):
                if message.startswith("Layer  1"):
                    os.kill(os.getpid(), signal.SIGKILL)
        source, out, text = sys.argv[1:]
        mobe_export.compress(source, out, effort="fast", calibration=text, progress=Killer())
    """
    killed = subprocess.run([sys.executable, "-c", program, granite, out, short_text])
    assert killed.returncode == -signal.SIGKILL and not out.exists()

    command = ["compress", "--in", granite, "--out", out, "--effort", "fast"]
    again = subprocess.run(
        [sys.executable, "-m", "mobe_export", *command, "--calibration", short_text],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Fitting: resuming" in again.stderr and "Layer  0" not in again.stderr
    assert contents(out) == contents(compressed)
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("change", ["nothing", "seed", "reduction", "text", "weights", "config"])
def test_old_work_is_reused_only_if_nothing_changed(change, source, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("Some words to calibrate on. " * 9)
    options = {"effort": "fast", "calibration": text, "work_dir": tmp_path / "work"}
    with pytest.raises(Killed):
        mobe_export.compress(source, tmp_path / "out", progress=Recorder("Fitting"), **options)

    if change in ("seed", "reduction"):
        options[change] = {"seed": 1, "reduction": 0.2}[change]
    elif change == "text":
        text.write_text("Some other text, as long... " * 9)
    elif change == "weights":
        tensors = {name: tensor * 1.01 for name, tensor in stored_tensors(source).items()}
        save_file(tensors, source / "model.safetensors", {"format": "pt"})
    elif change == "config":
        tiny.edit_json(source / "config.json", residual_multiplier=0.5)
    progress = Recorder()
    mobe_export.compress(source, tmp_path / "out", progress=progress, **options)
    assert any(progress.resumed.values()) == (change == "nothing")


def test_convert_keeps_its_fit_when_the_export_is_stopped(granite, tmp_path):
    out, options = tmp_path / "model.onnx", {"effort": "fast", "keep_checkpoint": tmp_path / "kept"}
    options["precision"] = "int8"
    with pytest.raises(Killed):
        mobe_export.convert(granite, out, progress=Recorder("Checking"), **options)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx.mobe-work"]

    progress = Recorder()
    mobe_export.convert(granite, out, progress=progress, **options)
    assert progress.resumed["Fitting"] and not any("Layer" in note for note in progress.notes)
    assert {path.name for path in tmp_path.iterdir()} == {"model.onnx", "model.onnx.data", "kept"}
    mobe_export.export(tmp_path / "kept", tmp_path / "again.onnx", precision="int8")
    assert (tmp_path / "again.onnx.data").read_bytes() == (
        tmp_path / "model.onnx.data"
    ).read_bytes()
