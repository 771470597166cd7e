"""The CUDA kernels' numbers, through the C entry."""

import ctypes
import random

import numpy as np
import onnx_ir as ir
import pytest
import torch
from onnx_ir.tensor_adapters import to_torch_dtype

from mobe_converters.checkpoints.sources import open_folder
from mobe_converters.cuda_ops import PackedExperts, run_on_cuda
from mobe_converters.geometry import PROJECTIONS, Geometry
from mobe_converters.layerwise import LayerwiseModel
from mobe_converters.onnx_export.packing import pack_projection
from mobe_converters.quantising.grid import ZERO_POINT, grid
from mobe_runtime import MobeError
from tests import tiny
from tests.families import lookalikes
from tests.families.published import PUBLISHED
from tests.kernels import attention, nodes
from tests.kernels.hosts import OneNode, node_session
from tests.kernels.nodes import relative_error

ENCODINGS = ["int2", "int3", "int4", "int5", "int6", "int8", "fp16", "bf16", "fp32"]
# Relative to the output's norm. bf16 rounds weights and activations, up to six times each.
TOLERANCE = 0.012
GEOMETRY = Geometry(experts=4, top_k=2, hidden=72, width=40)


def on_gpu(model, feed, gpu):
    node = OneNode(model)

    def placed(array):
        if array is None or isinstance(array, torch.Tensor):
            return array if array is None else array.to(gpu)
        dtype = to_torch_dtype(ir.DataType.from_numpy(array.dtype))
        return torch.tensor(np.ascontiguousarray(array).view(np.uint8), device=gpu).view(dtype)

    outputs = run_on_cuda(node.node.op_type, [*map(placed, node.inputs(feed))], node.attributes)
    return [output.float().cpu().numpy() for output in outputs]


def by_standard_operators(model, feed):
    return node_session(model, library=False).run(None, feed)[0]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_in_every_kernel(encoding, gpu, tmp_path):
    weight = torch.randn(45, 296)
    model = nodes.linear_model(tmp_path, weight, encoding)
    for tokens in (1, 17, 131):
        feed = {"hidden": torch.randn(1, tokens, 296).numpy()}
        expected = by_standard_operators(model, feed)
        assert relative_error(on_gpu(model, feed, gpu)[0], expected) < TOLERANCE / 2

    model, feed = nodes.lookup_model(tmp_path, weight, encoding), {"ids": np.array([[0, 44, 31]])}
    assert relative_error(on_gpu(model, feed, gpu)[0], by_standard_operators(model, feed)) < 1e-3

    stored = nodes.random_experts(GEOMETRY, ["up"], 32, 1, 2, activation="silu")
    model, feed = (
        nodes.experts_model(tmp_path, stored, GEOMETRY, encoding),
        nodes.random_feed(GEOMETRY, 1),
    )
    assert (
        relative_error(on_gpu(model, feed, gpu)[0], by_standard_operators(model, feed)) < TOLERANCE
    )


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_gathers_across_groups_in_every_tile(encoding, gpu, tmp_path):
    """The pool of `down` is ten blocks wide, so an expert's blocks have different scales."""
    geometry = Geometry(experts=2, top_k=1, hidden=40, width=32)
    stored = nodes.random_experts(geometry, ["down"], 32, 2, 10)
    stored["down"].bases.usage[:] = torch.tensor([[0, 9], [8, 3]])
    model = nodes.experts_model(tmp_path, stored, geometry, encoding)
    for tokens in (3, 40, 140):
        feed = nodes.random_feed(geometry, tokens)
        expected = by_standard_operators(model, feed)
        assert relative_error(on_gpu(model, feed, gpu)[0], expected) < TOLERANCE


@pytest.mark.parametrize("bits", [4, 5, 6])
def test_levels_lie_on_the_sides_that_the_kernels_assume(bits):
    below, above = (grid(bits).levels + ZERO_POINT).chunk(2)
    assert below.min() > 0 and below.max() < ZERO_POINT <= above.min()


@pytest.mark.parametrize("dtype", [torch.float32, torch.half, torch.bfloat16])
@pytest.mark.parametrize("features", [64, 45])
def test_a_linear_answers_in_its_inputs_type(dtype, features, gpu, tmp_path):
    weight, hidden = torch.randn(features, 96), torch.randn(1, 3, 96).to(dtype)
    (output,) = on_gpu(nodes.linear_model(tmp_path, weight, "bf16"), {"hidden": hidden}, gpu)
    assert relative_error(output, (hidden.float() @ weight.T).numpy()) < TOLERANCE / 2


def test_a_matrix_for_each_head(gpu, tmp_path):
    weights = torch.randn(3, 64, 41)
    model = nodes.linear_model(tmp_path, weights.flatten(0, 1), "bf16", heads=3)
    for tokens in (1, 18):
        hidden = torch.randn(1, tokens, 3, 41)
        expected = torch.einsum("bthi,hoi->btho", hidden, weights).flatten(2).numpy()
        assert (
            relative_error(on_gpu(model, {"hidden": hidden.flatten(2)}, gpu)[0], expected)
            < TOLERANCE
        )


@pytest.mark.parametrize("seed", range(16))
def test_random_layers_equal_the_reference(seed, gpu, tmp_path):
    """Every set of factored projections, with experts narrower and wider than the hidden size."""
    shapes = random.Random(seed)
    factored = [name for bit, name in enumerate(PROJECTIONS) if seed >> bit & 1]
    sizes = sorted([shapes.randint(20, 90), shapes.randint(20, 90)], reverse=seed < 8)
    geometry = Geometry(experts := shapes.randint(1, 4), shapes.randint(1, experts), *sizes)
    blocks = shapes.choice([32, 13]), shapes.randint(1, 3), shapes.randint(1, 3)
    stored = nodes.random_experts(geometry, [])
    for name in factored:
        activation = shapes.choice([None, None, None, "silu", "tanh", "none"])
        stored[name] = nodes.random_experts(geometry, [name], *blocks, activation)[name]
    biases = shapes.choice([None, torch.randn(experts, 2, geometry.width)])
    gating = biases, shapes.choice([None, (1.702, 2.0)])
    precision = shapes.choice(["int8", "int8", "bf16", "fp16"])
    model = nodes.experts_model(tmp_path, stored, geometry, precision, *gating)
    for tokens in (1, shapes.choice([7, 19, 70])):
        feed = nodes.random_feed(geometry, tokens)
        expected = nodes.reference_experts(stored, geometry, feed, *gating)
        assert relative_error(on_gpu(model, feed, gpu)[0], expected) < 2 * TOLERANCE


@pytest.fixture
def stored():
    return nodes.random_experts(GEOMETRY, ["gate", "down"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.half, torch.bfloat16])
def test_the_torch_module_answers_in_its_inputs_type(dtype, stored, gpu):
    packed = (pack_projection(stored[k], GEOMETRY.pool_first(k), "bf16") for k in PROJECTIONS)
    feed = nodes.random_feed(GEOMETRY, 5)
    hidden, chosen, routing = (torch.from_numpy(each[0]).to(gpu) for each in feed.values())
    output = PackedExperts(packed, GEOMETRY, gpu)(hidden.to(dtype), chosen, routing.to(dtype))
    expected = nodes.reference_experts(stored, GEOMETRY, feed)[0]
    assert output.dtype == dtype
    assert relative_error(output.float().cpu().numpy(), expected) < TOLERANCE


def test_a_checkpoints_layer_through_the_kernels(gpu, tmp_path):
    """gpt-oss has both kinds of bias, and its own activation."""
    source, values = lookalikes.save(tmp_path, PUBLISHED["gpt-oss-bf16"])
    tokens = torch.tensor([tiny.tokenizer().encode("Rivers")])
    model = LayerwiseModel(open_folder(source), gpu, torch.float32, packs_experts=True)
    expected = lookalikes.reference(values)(tokens, output_hidden_states=True).hidden_states[1]
    assert (
        0
        < relative_error(model.advance(0, model.embed(tokens)).numpy(), expected.numpy())
        < TOLERANCE
    )


def test_all_tokens_on_one_expert_and_no_tokens(gpu, tmp_path):
    geometry = Geometry(experts=3, top_k=1, hidden=24, width=16)
    stored, tokens = nodes.random_experts(geometry, []), 4100 if gpu.type == "cuda" else 300
    model, feed = (
        nodes.experts_model(tmp_path, stored, geometry, "bf16"),
        nodes.random_feed(geometry, tokens),
    )
    feed["experts"][:] = 1
    expected = nodes.reference_experts(stored, geometry, feed)
    assert relative_error(on_gpu(model, feed, gpu)[0], expected) < TOLERANCE
    assert on_gpu(model, nodes.random_feed(geometry, 0), gpu)[0].shape == (1, 0, 24)


@pytest.mark.parametrize("tokens", [2, 9])
def test_damaged_values_stay_in_bounds_and_in_their_token(tokens, stored, gpu, tmp_path):
    for name in ("gate", "down"):
        stored[name].bases.usage[:2, 0] = torch.tensor([-1, 2**31 - 1])
    model, feed = (
        nodes.experts_model(tmp_path, stored, GEOMETRY, "int8"),
        nodes.random_feed(GEOMETRY, tokens),
    )
    feed["experts"][0] = [0, 1]
    feed["experts"][0, 1] = [2**40, -1]
    assert np.isnan(on_gpu(model, feed, gpu)[0][0]).any(1).tolist() == [
        i == 1 for i in range(tokens)
    ]


@pytest.mark.parametrize(
    ("heads", "cached_heads", "size", "length", "window", "latent"),
    [
        (4, 1, 24, 1, -1, 0),
        (3, 1, 72, 17, 20, 0),
        (2, 2, 8, 2, 1, 0),
        (5, 1, 328, 3, -1, 300),
        (2, 1, 136, 1, -1, 0),
    ],
)
def test_attention_equals_torch(heads, cached_heads, size, length, window, latent, gpu):
    longest = 2200 if gpu.type == "cuda" else 140  # the interpreter is slow
    pasts = [0, longest if length == 1 else 33]
    feed = attention.random_feed(heads, cached_heads, size, length, pasts, np.float16)
    for name in ("value", "past_value", "sinks") if latent else ():
        del feed[name]
    model = attention.attention_model(heads, cached_heads, window, feed, latent)
    attention.assert_right(on_gpu(model, feed, gpu), feed, pasts, window, latent, tolerance=5e-3)


def test_attention_stays_in_its_cache_whatever_last_says(gpu):
    feed = attention.random_feed(2, 1, 8, 2, [3, 3], np.float16)
    feed["last"][:] = -(2**31), 2**31 - 1
    assert np.isfinite(on_gpu(attention.attention_model(2, 1, -1, feed), feed, gpu)[0]).all()


def test_offsets_beyond_32_bits(gpu):
    """Only the last expert's pages are ever touched."""
    experts, own = 2**21 + 1, torch.randint(-4, 5, (32, 32)).float()
    weights = torch.empty(experts, 1, 1, 32, 32, 1, device=gpu)
    weights[-1, 0, 0, :, :, 0] = own.T.to(gpu)
    hidden, chosen = torch.randint(-1, 2, (1, 32)).float(), torch.tensor([[experts - 1]])
    routed = [each.to(gpu) for each in (hidden, chosen, torch.ones(1, 1))]
    attributes = {"width": 32, "group_size": 256, "activation": "silu"}
    (output,) = run_on_cuda("MoBEExperts", [*routed, *[weights, *[None] * 6] * 3], attributes)
    inner = hidden @ own.T
    expected = (torch.nn.functional.silu(inner) * inner) @ own.T
    assert relative_error(output.cpu().numpy(), expected.numpy()) < 1e-3


def test_later_chunks_are_launched_on_their_own_tokens(stand_in, stored, tmp_path):
    stand_in.interprets, cpu = False, torch.device("cpu")
    on_gpu(
        nodes.experts_model(tmp_path, stored, GEOMETRY, "int4"),
        nodes.random_feed(GEOMETRY, 4100),
        cpu,
    )
    launches = [event for event in stand_in.events if event.arguments]
    assert {event.stream for event in launches} == {7}
    first, second = (event.arguments for event in launches if event.name == "combine")
    strides = {
        name: (second[name] - first[name]) / 4096 for name in first if second[name] != first[name]
    }
    assert strides == {"chosen": 8 * 2, "routing": 4 * 2, "outputs": 4 * 72}


@pytest.mark.parametrize("architecture", [7, 8, 9])
def test_each_gpu_gets_code_for_its_architecture(architecture, stand_in, tmp_path):
    stand_in.interprets, stand_in.architecture.value = False, architecture
    model = nodes.linear_model(tmp_path, torch.randn(40, 64), "int4")
    arguments = model, {"hidden": torch.randn(1, 9, 64)}, torch.device("cpu")
    if architecture < 8:
        with pytest.raises(MobeError, match=r"compute capability 8\.0"):
            on_gpu(*arguments)
        return
    on_gpu(*arguments)
    header = ctypes.string_at(stand_in.events[-1].image, 64)
    assert header.startswith(b"\x7fELF") and 10 * architecture in header[48:50]
