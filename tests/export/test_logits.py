from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mobe_export
from mobe_converters.options import EFFORTS
from tests import tiny
from tests.parity import assert_matches, open_session, run_in_pieces

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

every_variant = pytest.mark.parametrize("variant", tiny.VARIANTS)


@every_variant
def test_unfactored_export_equals_transformers(variant, tmp_path):
    source, out = tiny.save(tmp_path / "source", variant), tmp_path / "model.onnx"
    mobe_export.convert(source, out, reduction=0, precision="fp32")

    onnx.checker.check_model(out)
    for library in (True, False):
        assert_matches(open_session(out, library), tiny.reference(source))


@every_variant
def test_compressed_export_equals_its_expanded_checkpoint(variant, tmp_path, short_text):
    source, out = tiny.save(tmp_path / "source", variant), tmp_path / "model.onnx"
    mobe_export.compress(source, tmp_path / "mobe", effort="fast", calibration=short_text)
    mobe_export.export(tmp_path / "mobe", out, precision="fp32")
    mobe_export.expand(tmp_path / "mobe", tmp_path / "plain")

    for library in (True, False):
        assert_matches(open_session(out, library), tiny.reference(tmp_path / "plain"))


def test_real_granite_cut_to_two_layers(short_text, monkeypatch, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(GRANITE, num_hidden_layers=2)
    source = tmp_path / "source"
    model.save_pretrained(source)
    AutoTokenizer.from_pretrained(GRANITE).save_pretrained(source)
    mobe_export.export(source, tmp_path / "whole.onnx", precision="fp32")
    monkeypatch.setitem(EFFORTS, "fast", replace(EFFORTS["fast"], steps=1))
    options = {"effort": "fast", "calibration": short_text, "reduction": 0.1, "single_pass": True}
    mobe_export.compress(source, tmp_path / "mobe", **options)
    mobe_export.export(tmp_path / "mobe", tmp_path / "mobe.onnx", precision="fp32")
    mobe_export.expand(tmp_path / "mobe", tmp_path / "plain")

    for name, folder in (("whole.onnx", source), ("mobe.onnx", tmp_path / "plain")):
        reference = tiny.reference(folder)
        for library in (True, False):
            assert_matches(open_session(tmp_path / name, library), reference)
    assert (
        mobe_export.export(tmp_path / "mobe", tmp_path / "int8.onnx", precision="int8").parity.kl
        < 0.01
    )


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.half), ("bf16", torch.bfloat16)])
def test_half_precision_shards_export_exactly_in_their_own_type(precision, dtype, tmp_path):
    saving = {"max_shard_size": "200KB", "save_original_format": False}
    source = tiny.save(tmp_path / "source", dtype=dtype, saving=saving)
    mobe_export.export(source, tmp_path / "model.onnx", precision=precision)
    for library in (True, False):
        assert_matches(open_session(tmp_path / "model.onnx", library), tiny.reference(source))


def test_a_stored_head_wins_over_a_config_that_ties_it(tmp_path):
    source = tiny.save(tmp_path / "source", tie_word_embeddings=False)
    untied = tiny.reference(source)
    tiny.edit_json(source / "config.json", tie_word_embeddings=True)
    mobe_export.export(source, tmp_path / "model.onnx", precision="fp32")
    assert_matches(open_session(tmp_path / "model.onnx"), untied)


@pytest.mark.parametrize("library", [True, False])
def test_int8_stays_near_the_checkpoint(library, compressed, tmp_path):
    mobe_export.export(compressed, tmp_path / "model.onnx", precision="int8")
    mobe_export.expand(compressed, tmp_path / "plain")
    ids = np.random.default_rng(0).integers(1, 261, (2, 60))
    session = open_session(tmp_path / "model.onnx", library)
    actual = run_in_pieces(session, ids, np.ones_like(ids), [60])
    expected = tiny.reference(tmp_path / "plain")(torch.from_numpy(ids)).logits.numpy()
    assert np.median(np.abs(actual - expected).max(-1) / np.ptp(expected, axis=-1)) < 0.02


def test_the_graph_has_one_experts_node_a_layer_and_one_copy_of_a_tied_embedding(exported):
    model = onnx.load(exported, load_external_data=False)
    nodes = [node for node in model.graph.node if node.op_type == "MoBEExperts"]
    bodies = {(function.domain, function.name, function.overload) for function in model.functions}
    assert len(nodes) == 2
    assert all(("ai.mobe", node.op_type, node.overload) in bodies for node in nodes)
    assert not any("lm_head" in tensor.name for tensor in model.graph.initializer)
    assert {path.name for path in exported.parent.iterdir()} == {"model.onnx", "model.onnx.data"}


def test_without_the_library_no_expert_is_folded_into_a_constant(compressed, tmp_path):
    mobe_export.export(compressed, tmp_path / "model.onnx", calibration="none")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "folded.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(tmp_path / "model.onnx", options, ["CPUExecutionProvider"])

    def packed_experts(name):
        tensors = onnx.load(tmp_path / name, load_external_data=False).graph.initializer
        return {tensor.name for tensor in tensors if ".experts." in tensor.name}

    assert packed_experts("folded.onnx") == packed_experts("model.onnx") != set()
