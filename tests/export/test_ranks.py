"""Two ranks on loopback, against one process."""

import json
import subprocess
import sys

import pytest
import torch

import mobe_export
from tests import folders, tiny
from tests.progress import Recorder

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """As torchrun gives each rank: sums then have one order."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def torchrun(*arguments):
    command = [*TORCHRUN, *LOOPBACK, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def test_two_ranks_convert_to_the_same_bytes(short_text, tmp_path):
    source = tiny.save(tmp_path / "source", "qwen3-dense-layer-window-yarn")
    mobe_export.convert(source, tmp_path / "one.onnx", effort="fast", calibration=short_text)
    options = ["--effort", "fast", "--calibration", short_text, "--json"]
    out = tmp_path / "two.onnx"
    result = torchrun("-m", "mobe_export", "convert", "--in", source, "--out", out, *options)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["output"] == str(out)
    one, two = (tmp_path / f"{each}.onnx.data" for each in ("one", "two"))
    assert one.read_bytes() == two.read_bytes()


def test_a_lost_rank_loses_no_finished_layer(short_text, tmp_path):
    source, out = tiny.save(tmp_path / "source", num_hidden_layers=4), tmp_path / "out"
    program = tmp_path / "dying.py"
    program.write_text("""if True:
        import os, signal, sys, mobe_export
        class Killer(mobe_export.Progress):
            def note(self, message):
                if message.startswith("Layer  3"):
                    os.kill(os.getpid(), signal.SIGKILL)
        source, out, text = sys.argv[1:]
        options = {"effort": "fast", "calibration": text, "progress": Killer()}
        mobe_export.compress(source, out, distributed=True, **options)
    """)
    assert torchrun(program, source, out, short_text).returncode and not out.exists()

    options, progress = {"effort": "fast", "calibration": short_text}, Recorder()
    mobe_export.compress(source, out, progress=progress, **options)
    refitted = {note[:8] for note in progress.notes if note.startswith("Layer")}
    assert "Layer  3" in refitted and "Layer  1" not in refitted
    mobe_export.compress(source, tmp_path / "whole", **options)
    assert folders.contents(out) == folders.contents(tmp_path / "whole")


@pytest.mark.parametrize("memory", ["whole", "checkpointed"])
def test_sharded_fine_tuning_follows_one_process(memory, granite, compressed, short_text, tmp_path):
    options = {"data": short_text, "epochs": 2, "batch_tokens": 512, "memory": memory}
    student = folders.with_planted_error(compressed, tmp_path / "student")
    one = mobe_export.finetune(student, tmp_path / "one", teacher=granite, **options).tuning
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    places = ["--in", student, "--teacher", granite, "--out", tmp_path / "two"]
    result = torchrun("-m", "mobe_export", "finetune", *places, *flags, "--json")
    assert result.returncode == 0, result.stderr
    two = json.loads(result.stdout)["tuning"]
    gain = one.curve[0].kl - one.kl
    assert gain > 0
    assert [p["kl"] for p in two["curve"]] == pytest.approx([p.kl for p in one.curve], abs=gain / 5)
