"""Every family, as it is published, through every command."""

import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch

import mobe_export
import mobe_runtime
from mobe_converters.checkpoints.sources import open_folder
from mobe_converters.families import FAMILIES
from mobe_converters.planning.sizes import graph_bytes
from tests import folders, tiny
from tests.families import lookalikes
from tests.families.published import PUBLISHED
from tests.parity import assert_matches, open_session


@pytest.fixture(scope="module", params=PUBLISHED)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    source, values = lookalikes.save(folder, PUBLISHED[request.param])
    return SimpleNamespace(source=source, values=values, name=request.param)


@pytest.fixture(scope="module")
def factored(family, short_text):
    folder = family.source.with_name("mobe")
    report = mobe_export.compress(
        family.source, folder, reduction=0.1, effort="fast", calibration=short_text
    )
    assert report.reduction == pytest.approx(0.1, abs=0.005)
    return folder


def assert_file_matches(path, plain):
    reference = lookalikes.reference(plain)
    for library in (True, False):
        session = open_session(path, library)
        optional = {value.name for value in session.get_overridable_initializers()}
        plan = dict.fromkeys(optional & {"planned_length"}, np.array([lookalikes.LONGEST_TEXT]))
        assert_matches(session, reference, lookalikes.LONGEST_TEXT, **plan)


def test_the_table_has_every_family():
    assert {each.settings["model_type"] for each in PUBLISHED.values()} == set(FAMILIES)


def test_the_export_equals_the_reference_and_generates_as_it_does(family, tmp_path):
    out = tmp_path / "model.onnx"
    report = mobe_export.export(family.source, out, precision="fp32")
    onnx.checker.check_model(out)
    assert_file_matches(out, family.values)

    published = PUBLISHED[family.name]
    predicts_more = published.settings.get("num_nextn_predict_layers")
    assert len(report.left_out) == bool(published.strays) + bool(predicts_more)
    assert report.source_bytes == sum(f.stat().st_size for f in family.source.glob("*.safetensors"))

    prompt, reference = "The river rose", lookalikes.reference(family.values)
    ids = tiny.tokenizer().encode(prompt)
    while len(ids) < lookalikes.LONGEST_TEXT and ids[-1]:
        ids.append(int(reference(torch.tensor([ids])).logits[0, -1].argmax()))
    expected = tiny.tokenizer().decode(ids[len(prompt) :], skip_special_tokens=True)
    options = {"raw": True, "max_new_tokens": lookalikes.LONGEST_TEXT - len(prompt)}
    answer = mobe_runtime.load(out).generate(prompt, **options)
    assert answer == expected.rstrip("\N{REPLACEMENT CHARACTER}")  # half a character is held back


def test_compressed_it_equals_its_expanded_checkpoint(family, factored, tmp_path):
    mobe_export.export(factored, tmp_path / "model.onnx", precision="fp32")
    mobe_export.expand(factored, tmp_path / "plain")
    assert_file_matches(tmp_path / "model.onnx", tmp_path / "plain")

    original, plain = map(folders.stored_tensors, (family.values, tmp_path / "plain"))
    assert original.keys() == plain.keys()
    for name, expected in original.items():
        assert lookalikes.is_routed(name) or torch.equal(plain[name].float(), expected), name
    lookalikes.assert_experts_survive(family.values, tmp_path / "plain")


def test_compressing_widens_nothing(family, factored):
    before, after = (open_folder(folder) for folder in (family.source, factored))
    stored = folders.stored_tensors(factored)
    factors = sum(v.nbytes for k, v in stored.items() if "coefficients" in k or "bases." in k)
    assert after.weight_bytes - factors < before.weight_bytes


def test_int4_holds_its_weights_and_its_graphs_allowance(family, factored, short_text, tmp_path):
    out = tmp_path / "model.onnx"
    report = mobe_export.export(factored, out, effort="fast", calibration=short_text)
    assert report.parity.kl < 0.02
    assert out.stat().st_size <= graph_bytes(open_folder(factored))


def test_fine_tuning_undoes_a_planted_error(family, factored, short_text, tmp_path):
    student = folders.with_planted_error(factored, tmp_path / "student")
    options = {"teacher": family.source, "data": short_text, "epochs": 4, "batch_tokens": 512}
    tuning = mobe_export.finetune(student, tmp_path / "tuned", **options).tuning
    assert tuning.kl < 0.9 * tuning.curve[0].kl
    assert tuning.kl == pytest.approx(min(point.kl for point in tuning.curve), rel=0.1)


def test_the_plan_counts_parameters_from_the_config_alone(family, tmp_path):
    shutil.copy(family.source / "config.json", tmp_path)
    plan = mobe_export.estimate(tmp_path, tmp_path / "model.onnx", reduction=0.1)
    tensors = folders.stored_tensors(family.values)
    stored = sum(v.numel() for k, v in tensors.items() if "e_score" not in k)  # that is a buffer
    assert plan.original_parameters == stored
    assert plan.parameters / stored == pytest.approx(0.9, abs=0.005)
