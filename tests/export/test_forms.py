"""The mix form, bases that layers share, --bases-from and --top-k, end to end."""

import numpy as np
import onnx
import pytest
import torch

import mobe_export
from mobe_converters.checkpoints.sources import open_folder
from mobe_converters.planning.planner import Planner
from mobe_runtime.contract import EXPERTS_INPUTS, EXPERTS_OP
from tests import tiny
from tests.folders import config, contents, divergence, edit_weights, expanded, stored_tensors
from tests.parity import assert_matches, open_session, run_in_pieces
from tests.progress import Killed, Recorder

FORMS = {
    "global": {"share_bases": "global"},
    "auto": {"share_bases": "auto"},
    "silu": {"form": "mix"},
    "tanh-global": {"form": "mix", "activation": "tanh", "share_bases": "global"},
    "linear-bases-rank": {"form": "mix", "activation": "none", "bases": 3, "rank": 20},
}
LAYERS = 4


@pytest.fixture
def options(short_text):
    return {"effort": "fast", "calibration": short_text}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Each expert's gate, up and down lie in one of three bases, the same three in every layer."""
    folder = tiny.save(tmp_path_factory.mktemp("planted"), num_hidden_layers=LAYERS)
    bases = torch.randn(3, 3, 32, 96)

    def experts(projection):
        kinds = torch.randperm(10) % 3
        return 0.02 * torch.randn(10, 40, 32) @ bases[projection, kinds]

    def plant(name, tensor):
        if "input_linear" in name:
            return torch.cat([experts(0), experts(1)], 1)
        return experts(2).mT if "output_linear" in name else tensor

    return edit_weights(folder, plant)


def pools(folder):
    return {entry["pool"] for entry in config(folder)["factored"].values()}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("variant", ["planted", "granite-wide-biased", "qwen3"])
def test_onnx_matches_the_expanded_checkpoint(variant, form, planted, options, tmp_path):
    source = planted if variant == "planted" else tiny.save(tmp_path / "source", variant)
    out, kept = tmp_path / "model.onnx", tmp_path / "kept"
    options |= FORMS[form]
    report = mobe_export.convert(source, out, precision="fp32", keep_checkpoint=kept, **options)
    for library in (True, False):
        assert_matches(open_session(out, library), expanded(kept))
    stored = sum(t.numel() for t in stored_tensors(kept).values() if t.is_floating_point())
    assert report.parameters == stored
    if "bases" not in options:
        # A mixed pool grows by whole bases, which are large beside these models.
        checkpoint = open_folder(kept)
        rank = max(shape.rank for shape in checkpoint.factor_shapes.values())
        basis = rank * checkpoint.geometry.long / report.original_parameters
        tolerance = max(0.005, basis / 2 if "form" in options else 0)
        assert report.reduction == pytest.approx(0.25, abs=tolerance)


@pytest.mark.parametrize("form", ["global", "tanh-global"])
@pytest.mark.parametrize("variant", ["granite", "granite-wide-biased"])
def test_narrow_weights_store_a_shared_pool_once_and_keep_the_size(
    variant, form, options, tmp_path
):
    source, kept = tiny.save(tmp_path / "source", variant), tmp_path / "kept"
    mobe_export.compress(source, kept, bases=2, **options, **FORMS[form])
    out, size = tmp_path / "model.onnx", Planner(open_folder(kept)).least_bytes() * 3 // 2
    report = mobe_export.export(kept, out, max_size=size, **options)
    assert report.output_bytes <= size and report.parity.logit_error < 0.02

    graph = onnx.load(out, load_external_data=False).graph
    places = [i for i, name in enumerate(EXPERTS_INPUTS) if name.endswith("pool_weight")]
    nodes = [node for node in graph.node if node.op_type == EXPERTS_OP]
    used = [node.input[i] for node in nodes for i in places if node.input[i:] and node.input[i]]
    stored = [tensor for tensor in graph.initializer if tensor.name.endswith("pool.weight")]
    assert len(stored) == len(set(used)) == len(pools(kept)) < len(used)

    ids = np.arange(1, 41)[None]
    kernels, bodies = (
        run_in_pieces(open_session(out, library), ids, np.ones_like(ids), [39, 1])
        for library in (True, False)
    )
    assert np.median(np.abs(kernels - bodies).max(-1) / np.ptp(bodies, axis=-1)) < 0.02


def test_auto_finds_one_set_of_bases_for_all_layers(planted, options, tmp_path):
    reports = {
        mode: mobe_export.compress(
            planted, tmp_path / mode, reduction=0.36, rank=32, share_bases=mode, **options
        )
        for mode in ("layer", "auto")
    }
    assert reports["auto"].parameters == reports["layer"].parameters
    assert len(pools(tmp_path / "auto")) == 3 and len(pools(tmp_path / "layer")) > 9
    apart, shared = (divergence(tiny.reference(planted), expanded(tmp_path / m)) for m in reports)
    assert shared < 0.02 * apart


def test_auto_shares_nothing_between_unrelated_layers(granite, compressed, options, tmp_path):
    mobe_export.compress(granite, tmp_path / "auto", share_bases="auto", **options)
    torch.testing.assert_close(stored_tensors(tmp_path / "auto"), stored_tensors(compressed))


def test_auto_keeps_layers_apart_where_sharing_raises_the_error(source, options, tmp_path):
    common = torch.randn(24, 96)

    def plant(name, tensor):
        if "input_linear" not in name:
            return tensor
        # Alike, but each layer has a basis of its own, which a mixture only nears.
        return 0.02 * torch.randn(10, 80, 32) @ torch.cat([common, torch.randn(8, 96)])

    progress = Recorder()
    options |= {"share_bases": "auto", "form": "mix", "activation": "none", "bases": 1}
    mobe_export.compress(
        edit_weights(source, plant), tmp_path / "out", progress=progress, **options
    )
    assert sum("keep their own bases" in note for note in progress.notes) == 2
    assert len(pools(tmp_path / "out")) == 4


def test_analyze_tells_alike_layers_from_unrelated_ones(planted, granite, short_text, tmp_path):
    alike, unrelated = (
        np.array(
            [
                *mobe_export.analyze(
                    each, calibration=short_text, work_dir=tmp_path
                ).likeness.values()
            ]
        )
        for each in (planted, granite)
    )
    assert alike.shape == (3, LAYERS, LAYERS) and alike.min() > 0.5
    assert np.abs(unrelated - np.eye(2)).max() < 0.15


@pytest.mark.parametrize("stop", ["Sharing", "The up matrices", "Layer  1"])
def test_sharing_resumes_to_the_same_bytes(stop, granite, options, tmp_path):
    options["share_bases"] = "global"
    mobe_export.compress(granite, tmp_path / "whole", **options)
    with pytest.raises(Killed):
        mobe_export.compress(granite, tmp_path / "out", progress=Recorder(stop), **options)
    progress = Recorder()
    mobe_export.compress(granite, tmp_path / "out", progress=progress, **options)
    assert not any(note.startswith("The gate") for note in progress.notes) or stop == "Sharing"
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_the_papers_recipe_factors_every_gate_and_up_alike(granite, tmp_path):
    report = mobe_export.compress(granite, tmp_path / "out", form="mix", calibration="none")
    factored = config(tmp_path / "out")["factored"]
    assert sorted(name.split(".")[-1] for name in factored) == ["gate", "gate", "up", "up"]
    assert {entry["activation"] for entry in factored.values()} == {"silu"}
    assert np.ptp([entry["pool_blocks"] / entry["rank_blocks"] for entry in factored.values()]) <= 1
    assert report.reduction == pytest.approx(0.25, abs=0.005)


@pytest.mark.parametrize("form", ["global", "silu"])
def test_a_variant_starts_from_its_parents_bases(form, granite, source, options, tmp_path):
    parent, variant = tmp_path / "parent", tmp_path / "variant"
    mobe_export.compress(granite, parent, **options | FORMS[form] | {"effort": "standard"})
    edit_weights(source, lambda _, tensor: tensor + 0.005 * torch.randn_like(tensor))
    mobe_export.compress(source, variant, bases_from=parent, **options)
    assert config(variant)["factored"] == config(parent)["factored"]
    assert config(variant)["record"]["options"]["bases_from"] == "parent"

    mobe_export.compress(source, tmp_path / "afresh", **options | FORMS[form])
    ids = torch.randint(261, (16, 64), generator=torch.Generator().manual_seed(0))
    original = tiny.reference(source)
    started, afresh = (
        divergence(original, expanded(f), ids) for f in (variant, tmp_path / "afresh")
    )
    assert started < 1.05 * afresh
    for pool in pools(parent):
        ours, theirs = (stored_tensors(folder)[pool].flatten() for folder in (variant, parent))
        assert torch.cosine_similarity(ours, theirs, dim=0) > 0.9


@pytest.mark.parametrize("variant", ["granite", "qwen3"])
def test_top_k_routes_to_fewer_experts_and_is_measured_against_the_original(variant, tmp_path):
    source, out = tiny.save(tmp_path / "source", variant), tmp_path / "model.onnx"
    report = mobe_export.export(source, out, precision="fp32", top_k=2)
    assert report.quality.kl > 1e-3
    mobe_export.compress(source, tmp_path / "kept", reduction=0, top_k=2)
    tiny.edit_json(source / "config.json", num_experts_per_tok=2)
    assert_matches(open_session(out), tiny.reference(source))
    assert_matches(open_session(out), expanded(tmp_path / "kept"))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"top_k": 4}, "--top-k must be from 1 to the model's own 3"),
        ({"top_k": 0}, "--top-k"),
        ({"activation": "tanh"}, "--activation belongs to --form mix"),
        ({"form": "mix", "activation": "gelu"}, "--activation must be one of"),
        ({"bases": 0}, "--bases must be above 0"),
        ({"bases": 50}, "--bases 50 .* larger"),
        ({"bases": 2, "reduction": 0.2}, "Leave out --reduction"),
        ({"rank": 64}, "--rank must be at most 40"),
        ({"rank": 36}, "a multiple of 32"),
        ({"reduction": 0, "share_bases": "global"}, "Leave out --share-bases"),
        ({"bases_from": "x", "form": "mix"}, "Leave out --form"),
        ({"form": "mix", "calibration": "none", "reduction": 0.4}, "more than this model allows"),
    ],
)
def test_options_that_cannot_be_met_are_refused(given, cause, granite, tmp_path):
    with pytest.raises(mobe_export.MobeError, match=cause):
        mobe_export.compress(granite, tmp_path / "out", **given)
    assert not any(tmp_path.iterdir())


def test_bases_come_only_from_a_factored_variant(granite, planted, compressed, tmp_path):
    for donor, cause in ((granite, "has no bases"), (compressed, "not a variant")):
        with pytest.raises(mobe_export.MobeError, match=cause):
            mobe_export.compress(planted, tmp_path / "out", bases_from=donor)
