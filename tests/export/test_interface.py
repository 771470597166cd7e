import json

import pytest
import torch
from click.testing import CliRunner

import mobe_export
import mobe_runtime
from mobe_converters.calibration.windows import held_out_windows
from mobe_export.cli import main
from tests import tiny


@pytest.mark.parametrize("package", [mobe_export, mobe_runtime])
def test_every_public_name_exists(package):
    assert all(callable(getattr(package, name)) for name in package.__all__)


def test_every_command_is_a_function_too():
    assert set(main.commands) <= set(mobe_export.__all__)


def test_convert_reports_true_sizes_and_the_kl_that_transformers_gives(
    granite, short_text, tmp_path
):
    out = tmp_path / "a folder with spaces" / "módel.onnx"
    options = ["--effort", "fast", "--calibration", short_text, "--precision", "fp32", "--json"]
    command = ["convert", "--in", granite, "--out", out, "--keep-checkpoint", tmp_path / "kept"]
    result = CliRunner().invoke(main, list(map(str, command + options)), catch_exceptions=False)
    report = json.loads(result.stdout)
    assert report["output_bytes"] == sum(file.stat().st_size for file in out.parent.iterdir())
    assert report["source_bytes"] == (granite / "model.safetensors").stat().st_size
    assert report["parity"]["logit_error"] < 1e-5

    mobe_export.expand(tmp_path / "kept", tmp_path / "plain")
    metadata = mobe_runtime.load(out).decoder.metadata
    windows = held_out_windows(metadata, 261, report["quality"]["tokens"])
    p, q = (
        tiny.reference(f)(windows).logits.log_softmax(-1) for f in (granite, tmp_path / "plain")
    )
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(-1).mean()
    assert report["quality"]["kl"] == pytest.approx(float(kl), rel=0.01)
    agreement = (p.argmax(-1) == q.argmax(-1)).float().mean()
    assert report["quality"]["top1"] == pytest.approx(float(agreement), abs=0.002)


@pytest.mark.usefixtures("few_tokens")
def test_a_folder_wins_over_a_short_name(source, tmp_path, monkeypatch):
    source.rename(tmp_path / "deepseek-v3")
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["export", "--in", "deepseek-v3", "--out", "model.onnx"])
    assert result.exit_code == 0 and "at int4" in result.stdout
