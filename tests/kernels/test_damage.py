"""A damaged model or input gives an error that names the cause."""

import numpy as np
import pytest
import torch
from onnx import helper, numpy_helper

from mobe_converters.geometry import PROJECTIONS, Geometry
from mobe_runtime.contract import EXPERTS_INPUTS
from tests.kernels.nodes import experts_model, random_experts, random_feed
from tests.parity import open_session

GEOMETRY = Geometry(experts=6, top_k=2, hidden=100, width=70)


both_forms = pytest.mark.parametrize("model", [None, "silu"], indirect=True)


@pytest.fixture
def model(request, tmp_path):
    stored = random_experts(GEOMETRY, PROJECTIONS, activation=getattr(request, "param", None))
    return experts_model(tmp_path, stored, GEOMETRY, "int4", torch.randn(6, 2, 70))


def assert_refused(model, cause, **changes):
    with pytest.raises(Exception, match=f"MoBEExperts: .*{cause}"):
        open_session(model.SerializeToString()).run(None, random_feed(GEOMETRY, 5) | changes)


def edited(model, name, change):
    copy = type(model).FromString(model.SerializeToString())
    stored = copy.graph.node[0].input[EXPERTS_INPUTS.index(name)]
    tensor = next(tensor for tensor in copy.graph.initializer if tensor.name == stored)
    changed = numpy_helper.from_array(change(numpy_helper.to_array(tensor)), "changed")
    copy.graph.initializer.append(changed)
    copy.graph.node[0].input[EXPERTS_INPUTS.index(name)] = changed.name
    return copy


@both_forms
@pytest.mark.parametrize("name", EXPERTS_INPUTS[3:])
def test_any_weight_cut_along_any_axis_or_retyped(model, name):
    projection = name.split("_")[0]
    for axis in range(6):
        cut = edited(model, name, lambda array, axis=axis: np.delete(array, 0, axis % array.ndim))
        assert_refused(cut, f"({projection}|experts)")
    assert_refused(edited(model, name, lambda array: array.astype(np.int8)), projection)
    assert_refused(edited(model, name, lambda array: array.flatten()[0]), projection)


@both_forms
@pytest.mark.parametrize("name", EXPERTS_INPUTS[4:-1])
def test_any_missing_weight(model, name):
    model.graph.node[0].input[EXPERTS_INPUTS.index(name)] = ""
    assert_refused(model, name.split("_")[0])


@pytest.mark.parametrize("bits", [1, 7, 9])
def test_a_width_that_has_no_kernel(model, bits):
    damaged = edited(model, "up_weight", lambda array: array.take(range(bits), 3, mode="wrap"))
    assert_refused(damaged, f"up_weight has {bits} bits")


@pytest.mark.parametrize("block", [-1, 5, 2**31 - 1])
def test_an_index_outside_the_pool(model, block):
    def change(index):
        index = index.copy()
        index[-1, -1] = block
        return index

    assert_refused(edited(model, "down_usage", change), "down_usage points outside the pool")


@pytest.mark.parametrize("expert", [-1, 6, 2**40])
def test_an_expert_that_does_not_exist(model, expert):
    assert_refused(model, "not an expert", experts=np.full((1, 5, 2), expert))


def test_inputs_that_disagree(model):
    assert_refused(model, "routing has the shape", routing=np.ones((1, 5, 1), np.float32))
    assert_refused(model, "experts has the shape", hidden=np.ones((1, 9, 100), np.float32))
    assert_refused(model, "gate_pool_weight", hidden=np.ones((1, 5, 200), np.float32))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("width", 0, "width"),
        ("width", 2**62, "width"),
        ("width", 20, "gate_weight"),
        ("group_size", 0, "group_size"),
        ("group_size", 96, "group_size"),
        ("group_size", 32, "scale"),
        ("activation", "gelu", "activation gelu"),
    ],
)
def test_a_wrong_attribute(model, name, value, cause):
    attribute = next(entry for entry in model.graph.node[0].attribute if entry.name == name)
    attribute.CopyFrom(helper.make_attribute(name, value))
    assert_refused(model, cause)


@pytest.mark.parametrize("variable", ["MOBE_ISA", "MOBE_POOL"])
def test_an_unknown_setting(model, variable, monkeypatch):
    monkeypatch.setenv(variable, "fastest")
    assert_refused(model, variable)


@pytest.mark.parametrize("model", ["silu"], indirect=True)
@pytest.mark.parametrize(("value", "cause"), [("gelu", "gelu"), ("", "up_usage has the wrong")])
def test_a_wrong_activation_of_the_bases(model, value, cause):
    test_a_wrong_attribute(model, "up_basis_activation", value, cause)
