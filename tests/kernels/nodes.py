"""Models of one node, with random weights and a plain reference."""

import numpy as np
import onnx
import onnx_ir as ir
import torch

from mobe_converters.factoring.factors import Bases, Factors
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.onnx_export.graph import ModelGraph
from mobe_converters.onnx_export.nodes import typed
from mobe_converters.onnx_export.packing import pack, pack_projection

ACTIVATE = {"silu": lambda x: x * (1 + np.tanh(x / 2)) / 2, "tanh": np.tanh, "none": lambda x: x}


def _build(folder, inputs, add_node):
    """With the weights inline, so that a test can edit them."""
    with (folder / "node.data").open("wb") as data:
        graph = ModelGraph(data)
        model = ir.to_proto(graph.model(inputs, [add_node(graph)], {}))
    onnx.load_external_data_for_model(model, str(folder))
    return model


def _input(name, dtype=ir.DataType.FLOAT):
    return typed(name, dtype, [None, None, None])


def linear_model(folder, weight, precision=None, packed=None, heads=1):
    """`weight` has all the heads' rows."""
    hidden, packed = _input("hidden"), packed or pack(weight, precision)

    def add_node(graph):
        return graph.linear(hidden, graph.matrix("matrix", packed), len(weight) // heads, heads)

    return _build(folder, [hidden], add_node)


def lookup_model(folder, weight, precision):
    ids, packed = typed("ids", ir.DataType.INT64, [None, None]), pack(weight, precision)

    def add_node(graph):
        return graph.look_up(ids, graph.matrix("matrix", packed), *weight.shape)

    return _build(folder, [ids], add_node)


def experts_model(folder, stored, geometry, precision, biases=None, clamping=None):
    inputs = [_input("hidden"), _input("experts", ir.DataType.INT64), _input("routing")]
    packed = [
        pack_projection(stored[name], geometry.pool_first(name), precision) for name in PROJECTIONS
    ]

    def add_node(graph):
        return graph.experts("moe", inputs, packed, geometry, biases, clamping)

    return _build(folder, inputs, add_node)


def random_experts(geometry, factored, block=32, rank_blocks=2, pool_blocks=5, activation=None):
    """With an activation, `pool_blocks` counts bases."""
    stored = {}
    for name in PROJECTIONS:
        shape = geometry.shape(name)
        stored[name] = torch.randn(shape) / shape[2] ** 0.5
        if name in factored:
            rank = block * rank_blocks
            own = torch.randn(geometry.experts, geometry.short, rank) / rank**0.5
            if activation:
                pool = 2 * torch.randn(pool_blocks * rank_blocks, block, geometry.long)
                usage = torch.randn(geometry.experts, pool_blocks).softmax(1)
            else:
                pool = torch.randn(pool_blocks, block, geometry.long)
                usage = torch.randint(pool_blocks, (geometry.experts, rank_blocks)).int()
            stored[name] = Factors(own / shape[2] ** 0.5, Bases(pool, usage, activation))
    return stored


def random_feed(geometry, tokens):
    chosen = torch.rand(1, tokens, geometry.experts).topk(geometry.top_k).indices
    return {
        "hidden": torch.randn(1, tokens, geometry.hidden).numpy(),
        "experts": chosen.numpy(),
        "routing": torch.rand(chosen.shape).numpy(),
    }


def reference_experts(stored, geometry, feed, biases=None, clamping=None):
    """Rebuilds every expert, and runs every token through every one, in fp64."""

    def dense(name):
        value = stored[name]
        if not isinstance(value, Factors):
            return value.double().numpy()
        pool, usage = value.bases.pool.double().numpy(), value.bases.usage.numpy()
        if value.bases.activation:
            rows = ACTIVATE[value.bases.activation](usage @ pool.reshape(usage.shape[1], -1))
        else:
            rows = pool[usage]
        matrices = value.coefficients.double().numpy() @ rows.reshape(len(rows), -1, geometry.long)
        turned = (name == "down") == (geometry.hidden >= geometry.width)
        return matrices.swapaxes(1, 2) if turned else matrices

    hidden = feed["hidden"][0].astype(np.float64)
    gate, up = (hidden @ dense(name).swapaxes(1, 2) for name in ("gate", "up"))
    if biases is not None:
        gate, up = gate + biases[:, :1].numpy(), up + biases[:, 1:].numpy()
    neurons = ACTIVATE["silu"](gate) * up
    if clamping:
        slope, limit = clamping
        opening = ACTIVATE["silu"](slope * gate.clip(max=limit)) / slope
        neurons = opening * (1 + up.clip(-limit, limit))
    outputs = neurons @ dense("down").swapaxes(1, 2)
    picked = outputs[feed["experts"][0], np.arange(len(hidden))[:, None]]
    return (picked * feed["routing"][0, :, :, None]).sum(1)[None]


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
