import json
import shutil

import pytest
import torch
from click.testing import CliRunner
from torch.nn import functional

import mobe_export
from mobe_export import MobeError
from mobe_export.cli import main
from tests import tiny

TEXT = "".join(f"Line {number}: the ferry left at {number * 7 % 24}.\n" for number in range(400))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("eval") / "text.txt"
    path.write_text(TEXT)
    return path


def run_transformers(folder, windows):
    """The loss, the log-probabilities, and which experts each layer's router scores highest."""
    model = tiny.reference(folder)
    output = model(windows, output_router_logits=True)
    loss = functional.cross_entropy(output.logits[:, :-1].mT, windows[:, 1:])
    chosen = [scores.topk(3).indices.tolist() for scores in output.router_logits]
    return float(loss), output.logits.log_softmax(-1), chosen


@pytest.mark.parametrize("kind", ["checkpoint", "onnx"])
@pytest.mark.parametrize(
    ("variant", "layers"), [("granite", [0, 1]), ("qwen3-dense-layer-window-yarn", [0, 2])]
)
def test_every_figure_equals_that_from_transformers(kind, variant, layers, text, tmp_path):
    source, model = tiny.save(tmp_path / "source", variant), tmp_path / "mobe"
    mobe_export.compress(source, model, effort="fast", calibration="none")
    mobe_export.expand(model, tmp_path / "plain")
    if kind == "onnx":
        model = tmp_path / "a földer" / "model.onnx"
        mobe_export.export(tmp_path / "mobe", model, precision="fp32")
    # Past the first piece that calibration would cut the file into.
    result = mobe_export.eval(model, source, text=text, tokens=5120)

    windows = torch.tensor(tiny.tokenizer().encode(TEXT)[:5120]).view(-1, 128)
    loss, given, actual = run_transformers(tmp_path / "plain", windows)
    original_loss, wanted, expected = run_transformers(source, windows)
    quality = result.quality
    assert quality.tokens == 5120
    assert torch.tensor([quality.perplexity, quality.reference_perplexity]).log().tolist() == (
        pytest.approx([loss, original_loss], abs=1e-3)
    )
    kl = functional.kl_div(given, wanted, log_target=True, reduction="sum") / 5120
    assert quality.kl == pytest.approx(float(kl), rel=0.01)
    top1 = (given.argmax(-1) == wanted.argmax(-1)).float().mean()
    assert quality.top1 == pytest.approx(float(top1), abs=0.002)

    assert [shift.layer for shift in result.routing] == layers
    for shift, now, before in zip(result.routing, actual, expected, strict=True):
        lost = sum(len(set(old) - set(new)) for old, new in zip(before, now, strict=True))
        moved = sum(
            max(0, sum(expert in old for old in before) - sum(expert in new for new in now))
            for expert in range(10)
        )
        assert shift.changed == pytest.approx(lost / (3 * 5120), abs=5e-4)
        assert shift.usage == pytest.approx(moved / (3 * 5120), abs=5e-4)
    assert result.routing[0].changed < 5e-4 < result.routing[1].usage


def test_the_command_prints_text_or_json(exported, granite):
    command = ["eval", "--in", str(exported), "--against", str(granite), "--tokens", "256"]
    report = json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout)
    assert report["quality"]["kl"] < 1e-6 and len(report["routing"]) == 2
    printed = CliRunner().invoke(main, command).stdout
    assert f"{report['quality']['perplexity']:,.2f}" in printed and "100.0% agree" in printed


def test_text_saved_on_windows_scores_the_same(compressed, granite, text, tmp_path):
    saved = tmp_path / "saved.txt"
    saved.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    clean, other = (
        mobe_export.eval(compressed, granite, text=file, tokens=256) for file in (text, saved)
    )
    assert clean == other


@pytest.mark.parametrize(
    "change", [{"num_local_experts": 8}, {"num_hidden_layers": 3}, {"vocab_size": 300}]
)
def test_another_model_is_refused(change, exported, compressed, tmp_path):
    other = tiny.save(tmp_path / "other", **change)
    for model in (exported, compressed):
        with pytest.raises(MobeError, match="was not made from --against"):
            mobe_export.eval(model, other)


def test_another_tokenizer_is_refused(exported, source):
    tokenizer = json.loads((source / "tokenizer.json").read_text("utf-8"))
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(MobeError, match="was not made from --against"):
        mobe_export.eval(exported, source)


def test_bad_input_names_its_cause(exported, granite, tmp_path):
    (tmp_path / "empty.txt").touch()
    shutil.copy(exported, tmp_path / "alone.onnx")
    cases = [
        ({"source": tmp_path / "missing.onnx"}, r"missing\.onnx is missing"),
        ({"source": tmp_path / "alone.onnx"}, r"model\.onnx\.data"),
        ({"source": granite / "config.json"}, r"Cannot load .*config\.json"),
        ({"against": exported}, r"--against .* is a file"),
        ({"text": tmp_path / "missing.txt"}, r"Cannot read .*missing\.txt"),
        ({"text": tmp_path / "empty.txt"}, r"--text .* only 0 tokens"),
        ({"tokens": 0}, "--tokens"),
        ({"tokens": 10**12}, "--tokens"),
    ]
    for change, cause in cases:
        with pytest.raises(MobeError, match=cause):
            mobe_export.eval(**{"source": exported, "against": granite} | change)
