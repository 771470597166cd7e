import base64
import json
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import mobe_export
from mobe_converters.calibration.windows import sampled_windows
from mobe_converters.checkpoints.metadata import read_metadata
from mobe_converters.checkpoints.sources import open_folder
from mobe_export.cli import main
from tests import tiny


@pytest.fixture(scope="module")
def analysis(granite, short_text, tmp_path_factory):
    work = tmp_path_factory.mktemp("work")
    return mobe_export.analyze(granite, effort="fast", calibration=short_text, work_dir=work)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_profiles_equal_what_transformers_and_numpy_give(analysis, granite, short_text):
    model, metadata = tiny.reference(granite), read_metadata(open_folder(granite))
    experts, seen = model.model.layers[1].block_sparse_moe.experts, []
    experts.register_forward_hook(lambda _, inputs, output: seen.append(inputs[1]))
    windows = sampled_windows(str(short_text), metadata, 261, 16_384, 0)
    expected = model(windows).logits.log_softmax(-1)
    profile = analysis.layers[1]

    load = np.bincount(seen[0].flatten(), minlength=10) / seen[0].numel()
    assert profile.busiest == pytest.approx(10 * load.max(), rel=0.02)
    assert profile.evenness == pytest.approx(np.exp(-(load * np.log(load)).sum()) / 10, rel=0.01)
    energies = np.linalg.svd(experts.down_proj.mT.flatten(0, 1), compute_uv=False) ** 2
    rank = round(analysis.unrelated_redundancy * 96)
    share = energies[:rank].sum() / energies.sum()
    assert profile.redundancy["down"] == pytest.approx(share, rel=0.01)
    experts.down_proj.zero_()
    dropped = model(windows).logits.log_softmax(-1)
    kl = torch.nn.functional.kl_div(dropped, expected, log_target=True, reduction="none").sum(-1)
    assert profile.dependence == pytest.approx(float(kl.mean()), rel=0.3)


@pytest.mark.parametrize(
    "flags", ["--reduction 0 --precision int4", "--reduction 0.25 --precision int8"]
)
def test_a_row_foretells_its_conversion(flags, analysis, granite, short_text, tmp_path):
    (row,) = (each for each in analysis.options if each.options == flags)
    command = ["convert", "--in", granite, "--out", tmp_path / "m.onnx", "--json", *flags.split()]
    command += ["--effort", "fast", "--calibration", short_text]
    report = json.loads(CliRunner().invoke(main, list(map(str, command))).stdout)
    assert report["reduction"] == pytest.approx(row.reduction)
    data = (tmp_path / "m.onnx.data").stat().st_size
    assert row.bytes_per_token < data < report["output_bytes"] <= row.bytes < data + 220_000
    # The constants are a trained model's, and this one is random.
    assert 1 / 4 < report["quality"]["kl"] / row.kl < 4


def test_random_experts_share_nothing_so_plain_quantising_is_advised(analysis):
    assert analysis.recommendation.startswith("Plain quantising is the better buy")
    assert [each.kl for each in analysis.best_by_size] == sorted(
        (each.kl for each in analysis.best_by_size), reverse=True
    )


@pytest.mark.parametrize("command", [["analyze"], ["convert", "--out", "m.onnx"]])
def test_the_page_stands_alone_and_keeps_a_name_as_text(
    command, granite, short_text, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    name = "<script>alert(1)<b>{{ 7 }} é"
    shutil.copytree(granite, name)
    options = ["--in", name, "--report", "r.html", "--effort", "fast", "--calibration", short_text]
    result = CliRunner().invoke(main, list(map(str, command + options)), catch_exceptions=False)
    page = Page(tmp_path / "r.html")

    assert name in page.text and not page.tags & {"script", "b", "link"}
    assert str(tmp_path) not in page.text and len(page.links) == 5
    for link in page.links:
        image = base64.b64decode(link.removeprefix("data:image/svg+xml;base64,"), validate=True)
        assert ElementTree.fromstring(image).tag.endswith("svg")
    shown = r"KL \S+ and top-1 agreement \S+" if "convert" in command else r"use --max-size \w+"
    assert re.search(shown, " ".join(result.stdout.split()))[0] in page.text
    assert {path.name for path in tmp_path.iterdir()} <= {name, "r.html", "m.onnx", "m.onnx.data"}


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("cannot be none", {"calibration": "none"}),
        ("ends in .html", {"report": "page.pdf"}),
        ("already exists", {"report": "old.html"}),
    ],
)
def test_what_cannot_be_reported_is_refused(cause, options, granite, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.html").write_text("precious")
    with pytest.raises(mobe_export.MobeError, match=cause):
        mobe_export.analyze(granite, **options)
    with pytest.raises(mobe_export.MobeError, match=cause):
        mobe_export.convert(granite, "m.onnx", **{"report": "new.html"} | options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]
