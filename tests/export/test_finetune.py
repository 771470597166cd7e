import json
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

import mobe_export
from mobe_converters.calibration.documents import CORPUS
from mobe_converters.options import EFFORTS
from mobe_export.cli import main
from tests import tiny
from tests.folders import config, contents, divergence, edit_weights, expanded, stored_tensors
from tests.parity import assert_matches, open_session
from tests.progress import Killed, Recorder

SHORT = {"tokens": 8192, "batch_tokens": 256}


@pytest.fixture(scope="module")
def tuned(granite, compressed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned") / "tuned"
    return folder, mobe_export.finetune(compressed, folder, teacher=granite, **SHORT)


def own_text(model):
    torch.manual_seed(1)
    options = {"do_sample": True, "top_k": 0, "min_new_tokens": 63, "max_new_tokens": 63}
    return model.generate(torch.randint(1, 261, (32, 1)), pad_token_id=0, **options)


def test_the_result_is_closer_to_the_teacher_in_transformers_and_no_larger(
    tuned, granite, compressed
):
    folder, report = tuned
    teacher = tiny.reference(granite)
    text = own_text(teacher)
    before, after = (divergence(teacher, expanded(each), text) for each in (compressed, folder))
    assert after < 0.98 * before
    curve = report.tuning.curve
    assert (curve[0].tokens, curve[-1].tokens) == (0, SHORT["tokens"])
    assert report.tuning.kl == pytest.approx(min(point.kl for point in curve), rel=0.01)
    layouts = [
        {k: (t.shape, t.dtype) for k, t in stored_tensors(f).items()} for f in (compressed, folder)
    ]
    assert layouts[0] == layouts[1]
    assert config(folder)["record"]["finetunes"][0]["teacher"]["name"] == granite.name


@pytest.mark.parametrize("memory", ["checkpointed", "blockwise"])
def test_every_memory_mode_gives_the_same_bytes(memory, tuned, granite, compressed, tmp_path):
    mobe_export.finetune(compressed, tmp_path / "out", teacher=granite, memory=memory, **SHORT)
    assert contents(tmp_path / "out") == contents(tuned[0])


@pytest.mark.parametrize(
    "stop", ["Writing text", "Fine-tuning on", "After         0", "After     8,192"]
)
def test_a_stopped_run_resumes_to_the_same_bytes(stop, tuned, granite, compressed, tmp_path):
    options = {"teacher": granite} | SHORT
    with pytest.raises(Killed):
        mobe_export.finetune(compressed, tmp_path / "out", progress=Recorder(stop), **options)
    report = mobe_export.finetune(compressed, tmp_path / "out", **options)
    assert contents(tmp_path / "out") == contents(tuned[0]) and report.tuning == tuned[1].tuning


def test_a_killed_process_resumes_to_the_same_bytes(tuned, granite, compressed, tmp_path):
    out = tmp_path / "out"
    program = """if True:
        import os, signal, sys, mobe_export
        class Killer(mobe_export.Progress):
            def note(self, message):
                if "5,120 tokens" in message:
                    os.kill(os.getpid(), signal.SIGKILL)
        source, out, teacher = sys.argv[1:]
        options = {"tokens": 8192, "batch_tokens": 256, "progress": Killer()}
        mobe_export.finetune(source, out, teacher=teacher, **options)
    """
    killed = subprocess.run([sys.executable, "-c", program, compressed, out, granite])
    assert killed.returncode == -signal.SIGKILL and not out.exists()

    command = ["finetune", "--in", compressed, "--out", out, "--teacher", granite]
    command += ["--tokens", 8192, "--batch-tokens", 256]
    result = CliRunner().invoke(main, list(map(str, command)), catch_exceptions=False)
    assert "Fine-tuning: resuming at 50%" in result.stderr and "validation KL" in result.stdout
    assert contents(out) == contents(tuned[0]) and list(tmp_path.iterdir()) == [out]


def test_a_ruinous_step_size_gives_the_model_back_unchanged(granite, compressed, tmp_path):
    report = mobe_export.finetune(compressed, tmp_path / "out", teacher=granite, rate=1e4, **SHORT)
    assert contents(tmp_path / "out") == contents(compressed)
    assert report.tuning.kl == report.tuning.curve[0].kl
    assert not (tmp_path / "out" / "config.json").samefile(compressed / "config.json")


@pytest.mark.parametrize(
    ("variant", "form", "loss"),
    [
        ("granite-wide-biased", {}, "mse-ce"),
        ("granite", {"form": "mix", "top_k": 2}, "kl"),
        ("qwen3-dense-layer-window-yarn", {"share_bases": "global"}, "kl"),
    ],
)
def test_chats_tune_every_form_for_whole_epochs(variant, form, loss, short_text, tmp_path):
    source, data = tiny.save(tmp_path / "source", variant), tmp_path / "chats.jsonl"
    lines = (CORPUS / "chat.jsonl").read_text("utf-8").splitlines()
    data.write_text("\n".join([line for line in lines if "messages" in json.loads(line)][:2]))
    mobe_export.compress(source, tmp_path / "mobe", effort="fast", calibration=short_text, **form)
    # Random weights leave little to repair, so the teacher differs in a way that gains can learn.
    edit_weights(source, lambda name, tensor: 1.1 * tensor if "norm" in name else tensor)
    options = {"teacher": source, "data": data, "loss": loss, "batch_tokens": 256, "rate": 10}
    once, twice = (
        mobe_export.finetune(tmp_path / "mobe", tmp_path / str(n), epochs=n, **options).tuning
        for n in (1, 2)
    )
    assert twice.curve[-1].tokens == 2 * once.curve[-1].tokens
    # Cross-entropy pulls toward the text, which this teacher knows nothing of.
    assert twice.kl < (0.8 if loss == "kl" else 0.99) * twice.curve[0].kl


@pytest.fixture
def brief(monkeypatch, short_text):
    monkeypatch.setitem(EFFORTS, "thorough", replace(EFFORTS["fast"], tuning_tokens=32_768))
    return {"effort": "thorough", "calibration": short_text}


@pytest.mark.parametrize("variant", ["granite", "granite-wide-biased"])
def test_a_thorough_conversion_tunes_the_rounded_weights(variant, brief, tmp_path):
    source, out = tiny.save(tmp_path / "source", variant), tmp_path / "tuned.onnx"
    plain = mobe_export.convert(source, tmp_path / "plain.onnx", **brief | {"effort": "fast"})
    report = mobe_export.convert(source, out, report=tmp_path / "page.html", **brief)
    assert plain.tuning is None and report.output_bytes == pytest.approx(plain.output_bytes, abs=99)
    assert report.tuning.kl < 0.99 * report.tuning.curve[0].kl
    assert "Validation KL against" in (tmp_path / "page.html").read_text()


def test_a_thorough_conversion_resumes_its_fine_tuning(granite, brief, tmp_path):
    out, progress = tmp_path / "m.onnx", Recorder()
    mobe_export.convert(granite, tmp_path / "whole.onnx", **brief)
    with pytest.raises(Killed):
        mobe_export.convert(granite, out, progress=Recorder("After    20,480"), **brief)
    mobe_export.convert(granite, out, progress=progress, **brief)
    assert progress.resumed["Fine-tuning"] == 8
    assert (tmp_path / "m.onnx.data").read_bytes() == (tmp_path / "whole.onnx.data").read_bytes()


def test_a_thorough_conversion_keeps_the_tuned_checkpoint(granite, brief, tmp_path):
    out, kept = tmp_path / "model.onnx", tmp_path / "kept"
    mobe_export.convert(granite, out, precision="fp32", keep_checkpoint=kept, **brief)
    assert config(kept)["record"]["finetunes"]
    assert_matches(open_session(out), expanded(kept))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"tokens": 0}, "--tokens must be above 0"),
        ({"epochs": 10**6}, "--epochs must be at most"),
        ({"rate": float("nan")}, "--rate"),
        ({"loss": "l1"}, "--loss must be one of"),
        ({"data": "missing.jsonl"}, "missing.jsonl"),
        ({"teacher": "no/such/folder"}, "--teacher"),
    ],
)
def test_bad_options_are_refused_before_any_work(given, cause, granite, compressed, tmp_path):
    with pytest.raises(mobe_export.MobeError, match=cause):
        mobe_export.finetune(compressed, tmp_path / "out", **{"teacher": granite} | given)
    assert not any(tmp_path.iterdir())


def test_wrong_checkpoints_are_refused(granite, compressed, tmp_path):
    other = tiny.save(tmp_path / "other", vocab_size=300)
    for student, out, teacher, cause in [
        (granite, tmp_path / "out", granite, "is a plain checkpoint"),
        (compressed, tmp_path / "out", other, "vocabulary sizes differ"),
        (compressed, compressed, granite, "would replace"),
    ]:
        with pytest.raises(mobe_export.MobeError, match=cause):
            mobe_export.finetune(student, out, teacher=teacher, force=True)
