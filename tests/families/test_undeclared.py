"""Families that we know only through transformers' common experts interface."""

import pytest

import mobe_export
from mobe_export import MobeError
from tests import folders, tiny
from tests.families import lookalikes
from tests.families.published import SMALL

WIDTHS = {"intermediate_size": 72, "moe_intermediate_size": 40}
OTHERS = {
    "granitemoeshared": tiny.GRANITE | {"shared_intermediate_size": 56},
    "minimax_m2": {"intermediate_size": 40, "num_local_experts": 10, "head_dim": 16},
    "ernie4_5_moe": WIDTHS | {"moe_num_experts": 10, "moe_k": 3, "moe_layer_end_index": 1},
    "hunyuan_v1_moe": {"intermediate_size": 40, "num_experts": 10, "moe_topk": 3, "head_dim": 16},
    "dots1": WIDTHS | {"n_routed_experts": 10, "n_shared_experts": 1},
    "flex_olmo": {"intermediate_size": 40, "num_experts": 10},
}


@pytest.fixture(params=OTHERS)
def source(request, tmp_path):
    settings = SMALL | OTHERS[request.param] | {"model_type": request.param}
    return lookalikes.write(tmp_path / "source", settings, lookalikes.random_weights(settings))


def test_it_is_analysed_compressed_and_expanded_but_not_exported(source, short_text, tmp_path):
    assert mobe_export.analyze(source, calibration=short_text, work_dir=tmp_path / "work").layers
    options = {"reduction": 0.1, "effort": "fast", "calibration": short_text}
    mobe_export.compress(source, tmp_path / "mobe", **options)
    mobe_export.expand(tmp_path / "mobe", tmp_path / "plain")
    assert folders.stored_tensors(tmp_path / "plain").keys() == set(folders.stored_tensors(source))
    lookalikes.assert_experts_survive(source, tmp_path / "plain")

    with pytest.raises(
        MobeError, match=f"{folders.config(source)['model_type']!r} cannot be exported"
    ):
        mobe_export.export(tmp_path / "mobe", tmp_path / "model.onnx")
