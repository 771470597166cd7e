import functools
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest
import torch

from mobe_converters.geometry import PROJECTIONS, Geometry
from mobe_converters.onnx_export.graph import ModelGraph
from mobe_converters.onnx_export.nodes import typed
from mobe_converters.onnx_export.packing import pack, pack_rounded
from mobe_converters.options import ACTIVATIONS
from mobe_converters.quantising.grid import WIDTHS, Rounded, grid
from mobe_runtime import MobeError
from tests.kernels import hosts
from tests.kernels.hosts import node_session
from tests.kernels.nodes import (
    experts_model,
    linear_model,
    lookup_model,
    random_experts,
    random_feed,
    reference_experts,
    relative_error,
)
from tests.parity import open_session

# Relative to the norm of the output. int8 rounds weights and activations, up to six times each.
TOLERANCE = {"fp32": 2e-6, "fp16": 1.5e-3, "bf16": 0.012, "int8": 0.03}
# Around the rows that the kernels hold in registers, their batch and their chunk.
TOKEN_COUNTS = (1, 2, 7, 97, 530)
FORMS = [names for size in range(4) for names in itertools.combinations(PROJECTIONS, size)]
GEOMETRY = Geometry(experts=6, top_k=2, hidden=100, width=70)

every_precision = pytest.mark.parametrize("precision", TOLERANCE)


def run(model, feed, **options):
    return node_session(model, **options).run(None, feed)[0]


def check_random_layers(tmp_path, precision, mixed=False, **options):
    shapes = random.Random(0)
    for factored, wide in itertools.product(FORMS, (False, True)):
        sizes = sorted([shapes.randint(20, 150), shapes.randint(20, 150)], reverse=not wide)
        experts = shapes.randint(1, 9)
        geometry = Geometry(experts, shapes.randint(1, experts), *sizes)
        blocks = shapes.choice([32, 32, 13]), shapes.randint(1, 4), shapes.randint(1, 9)
        stored = random_experts(geometry, factored, *blocks)
        for name in factored if mixed else ():
            activation = shapes.choice([*ACTIVATIONS, *ACTIVATIONS, None])
            stored[name] = random_experts(geometry, [name], *blocks, activation)[name]
        biases = shapes.choice([None, torch.randn(experts, 2, geometry.width)])
        gating = biases, shapes.choice([None, None, (1.702, 2.0)])
        model = experts_model(tmp_path, stored, geometry, precision, *gating)
        session = node_session(model, **options)
        for tokens in TOKEN_COUNTS:
            feed = random_feed(geometry, tokens)
            if hosts.harness and tokens > 7:  # it is slow
                continue
            expected = reference_experts(stored, geometry, feed, *gating)
            error = relative_error(session.run(None, feed)[0], expected)
            assert error < TOLERANCE[precision], (geometry, factored, blocks, tokens)


@every_precision
@pytest.mark.parametrize("way", ["shared", "gathered"])
def test_experts_equal_the_reference(instruction_set, precision, way, tmp_path, monkeypatch):
    monkeypatch.setenv("MOBE_POOL", way)
    check_random_layers(tmp_path, precision)


@every_precision
def test_mixed_experts_equal_the_reference(instruction_set, precision, tmp_path):
    check_random_layers(tmp_path, precision, mixed=True)


@every_precision
@pytest.mark.parametrize("mixed", [False, True])
def test_function_body_equals_the_reference(precision, mixed, tmp_path):
    check_random_layers(tmp_path, precision, mixed, library=False)


@pytest.mark.parametrize("bits", WIDTHS)
def test_bases_of_every_width_are_mixed_as_the_function_body_mixes_them(bits, tmp_path):
    stored = random_experts(GEOMETRY, PROJECTIONS, activation="silu")
    model, feed = experts_model(tmp_path, stored, GEOMETRY, f"int{bits}"), random_feed(GEOMETRY, 9)
    assert relative_error(run(model, feed), run(model, feed, library=False)) < TOLERANCE["int8"]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("library", [True, False])
def test_linear_is_exact_on_values_that_need_no_rounding(
    instruction_set, precision, library, tmp_path
):
    weight = torch.randint(-127, 128, (45, 168)).float()
    model = linear_model(tmp_path, weight, precision)
    for tokens in TOKEN_COUNTS:
        hidden = torch.randint(-127, 128, (2, tokens, 168)).float()
        actual = run(model, {"hidden": hidden.numpy()}, library=library)
        assert relative_error(actual, (hidden.double() @ weight.double().T).numpy()) < 1e-6


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("library", [True, False])
def test_every_code_of_every_width_is_read_exactly(instruction_set, bits, library, tmp_path):
    # Full-range levels, which would saturate a careless byte product.
    codes = torch.randint(2**bits, (64, 320), dtype=torch.uint8)
    codes[0], codes[1] = 0, 2**bits - 1
    scale = torch.rand(64, 2).half()
    weight = grid(bits).levels[codes.long()] * scale.repeat_interleave(256, 1)[:, :320]
    model = linear_model(tmp_path, weight[:45], packed=pack_rounded(Rounded(codes, scale, bits)))
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5
    hadamard = torch.block_diag(*[functools.reduce(torch.kron, [pair] * 5)] * 10)
    for tokens in TOKEN_COUNTS:
        # Inputs that need no rounding: each block reaches 127, and no pair's sum passes it.
        turned = torch.randint(-63, 64, (2, tokens, 160, 2)).float()
        turned[..., ::16, :], turned[0, 0] = torch.tensor([-127, 0]), torch.tensor([64, 63])
        turned[0, 0, 0:160:16] = torch.tensor([127, 0])
        turned = turned.flatten(2)
        actual = run(model, {"hidden": (turned @ hadamard).numpy()}, library=library)
        assert relative_error(actual, (turned.double() @ weight[:45].double().T).numpy()) < 1e-5


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.half), ("bf16", torch.bfloat16)])
def test_every_finite_16_bit_weight_is_read_exactly(instruction_set, precision, dtype, tmp_path):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).float()
    weight = patterns.nan_to_num(0, 0, 0).view(-1, 32)
    actual = run(linear_model(tmp_path, weight, precision), {"hidden": torch.eye(32)[None].numpy()})
    np.testing.assert_array_equal(actual[0], weight.T)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_weights_that_overflow_are_refused(precision, tmp_path):
    with pytest.raises(MobeError, match=f"matrix has weights too large for {precision}"):
        linear_model(tmp_path, torch.full((40, 64), -1e8), precision)


def test_tiny_int8_weights_keep_their_precision(instruction_set, tmp_path):
    weight, hidden = 1e-4 * torch.randn(40, 64), torch.randn(1, 3, 64)
    actual = run(linear_model(tmp_path, weight, "int8"), {"hidden": hidden.numpy()})
    assert relative_error(actual, (hidden @ weight.T).numpy()) < TOLERANCE["int8"]


def test_an_outlier_spoils_only_its_own_block(instruction_set, tmp_path):
    weight, hidden = torch.randn(40, 128), torch.randn(1, 3, 128)
    weight[:, :32], hidden[..., 5] = 0, 1e5
    actual = run(linear_model(tmp_path, weight, "int8"), {"hidden": hidden.numpy()})
    assert relative_error(actual, (hidden @ weight.T).numpy()) < TOLERANCE["int8"]


def test_the_largest_weights_times_the_largest_inputs(instruction_set, tmp_path):
    codes, scale = torch.full((32, 32), 255, dtype=torch.uint8), torch.ones(32, 1).half()
    model = linear_model(tmp_path, codes, packed=pack_rounded(Rounded(codes, scale, 8)))
    spike = torch.eye(32)[None, :1].numpy()  # rotated, all its values are equal
    np.testing.assert_allclose(run(model, {"hidden": spike}), 127 * 32**0.5, rtol=0.01)


@pytest.mark.parametrize("precision", [*(f"int{bits}" for bits in WIDTHS), "fp16", "bf16", "fp32"])
def test_looked_up_rows_are_the_matrixs_own(instruction_set, precision, tmp_path):
    weight, feed = torch.randn(70, 300), {"ids": np.array([[0, 69, 31], [32, 5, 5]])}
    model = lookup_model(tmp_path, weight, precision)
    rows = run(model, feed)
    assert relative_error(rows, run(model, feed, library=False)) < 1e-6
    assert relative_error(rows, weight[feed["ids"]].numpy()) < 0.4
    with pytest.raises(Exception, match="70, which is not a token"):
        run(model, {"ids": np.array([[70]])})


def test_large_activations_neither_overflow_nor_vanish(instruction_set, tmp_path):
    stored, feed = random_experts(GEOMETRY, ()), random_feed(GEOMETRY, 9)
    feed["hidden"] *= 1000
    actual = run(experts_model(tmp_path, stored, GEOMETRY, "fp32"), feed)
    assert relative_error(actual, reference_experts(stored, GEOMETRY, feed)) < TOLERANCE["fp32"]


@every_precision
def test_a_nan_stays_in_its_token(instruction_set, precision, tmp_path):
    model = experts_model(tmp_path, random_experts(GEOMETRY, PROJECTIONS), GEOMETRY, precision)
    feed = random_feed(GEOMETRY, 9)
    feed["hidden"][0, 4, 50] = np.nan
    assert np.isnan(run(model, feed)[0]).any(-1).tolist() == [token == 4 for token in range(9)]


@pytest.mark.parametrize("way", ["shared", "gathered"])
def test_all_tokens_on_one_expert_and_no_tokens(instruction_set, way, tmp_path, monkeypatch):
    monkeypatch.setenv("MOBE_POOL", way)
    stored, feed = random_experts(GEOMETRY, PROJECTIONS), random_feed(GEOMETRY, 600)
    model = experts_model(tmp_path, stored, GEOMETRY, "fp32")
    feed["experts"][:] = 3
    expected = reference_experts(stored, GEOMETRY, feed)
    assert relative_error(run(model, feed), expected) < TOLERANCE["fp32"]
    assert run(model, random_feed(GEOMETRY, 0)).shape == (1, 0, GEOMETRY.hidden)


@pytest.mark.parametrize("activation", [None, "silu"])
def test_threads_and_concurrent_callers_change_no_bit(activation, tmp_path):
    stored = random_experts(GEOMETRY, PROJECTIONS, activation=activation)
    model = experts_model(tmp_path, stored, GEOMETRY, "int8")
    feeds = [random_feed(GEOMETRY, tokens) for tokens in TOKEN_COUNTS * 4]
    session = node_session(model, threads=3)
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(lambda feed: session.run(None, feed)[0], feeds))
    for feed, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result, run(model, feed, threads=1))


def test_the_setting_really_changes_the_way_through_the_pool(tmp_path, monkeypatch):
    # Only the shared way sums a token's experts before rounding, so the last digits differ.
    model = experts_model(tmp_path, random_experts(GEOMETRY, ["down"]), GEOMETRY, "int8")
    feed, results = random_feed(GEOMETRY, 9), []
    for way in ("shared", "gathered"):
        monkeypatch.setenv("MOBE_POOL", way)
        results.append(run(model, feed))
    assert 1e-4 < relative_error(*results) < TOLERANCE["int8"]


def test_weights_beyond_four_gigabytes_of_external_data(tmp_path):
    weight, hidden = torch.randn(40, 64), torch.randn(1, 3, 64)
    with (tmp_path / "model.onnx.data").open("wb") as data:
        data.seek(5 * 2**30 + 1)  # a hole, which takes no disk
        graph, given = ModelGraph(data), typed("hidden", ir.DataType.FLOAT, [1, 3, 64])
        output = graph.linear(given, graph.matrix("matrix", pack(weight, "fp32")), len(weight))
    ir.save(graph.model([given], [output], {}), tmp_path / "model.onnx")
    actual = open_session(tmp_path / "model.onnx").run(None, {"hidden": hidden.numpy()})[0]
    assert relative_error(actual, (hidden @ weight.T).numpy()) < TOLERANCE["fp32"]


@every_precision
@pytest.mark.parametrize("library", [True, False])
def test_a_linear_with_a_matrix_for_each_head(precision, library, tmp_path):
    weights = torch.randn(3, 64, 41)
    model = linear_model(tmp_path, weights.flatten(0, 1), precision, heads=3)
    for tokens in TOKEN_COUNTS:
        hidden = torch.randn(2, tokens, 3, 41)
        expected = torch.einsum("bthi,hoi->btho", hidden.double(), weights.double()).flatten(2)
        actual = run(model, {"hidden": hidden.flatten(2).numpy()}, library=library)
        assert relative_error(actual, expected.numpy()) < TOLERANCE[precision]
