"""Our operators in standard ones, for ONNX Runtime without the library and for other engines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np
import onnx_ir as ir

from mobe_converters.onnx_export.nodes import OPSET, Nodes, typed
from mobe_converters.onnx_export.packing import GROUP_SIZE, ZERO_POINT
from mobe_converters.options import DTYPES
from mobe_runtime import contract
from mobe_runtime.contract import TILE

FLOAT = ir.DataType.FLOAT
MICROSOFT = "com.microsoft"
OPSETS = {"": OPSET, MICROSOFT: 1}


class Form(Enum):
    WHOLE = "whole"
    POOL_FIRST = "pool_first"
    POOL_LAST = "pool_last"


@dataclass(frozen=True)
class Matrix:
    """A packed matrix in a graph."""

    weight: ir.Value
    scale: ir.Value | None

    def gather(self, nodes: Nodes, indices: ir.Value, axis: int = 0) -> "Matrix":
        scale = self.scale and nodes.op("Gather", self.scale, indices, axis=axis)
        return Matrix(nodes.op("Gather", self.weight, indices, axis=axis), scale)


def _dequantised(nodes: Nodes, levels: ir.Value, scale: ir.Value) -> ir.Value:
    return nodes.op("Mul", nodes.op("Sub", levels, float(ZERO_POINT)), nodes.cast(scale, FLOAT))


def look_up_rows(nodes: Nodes, matrix: Matrix, ids: ir.Value, columns: int) -> ir.Value:
    """Rows of a packed matrix, read in place: a tied embedding is then stored once."""
    assert matrix.weight.shape is not None
    _, blocks, lanes, _, _ = matrix.weight.shape.numpy()
    ids = nodes.op("Unsqueeze", ids, [2, 3, 4])
    panel, row = nodes.op("Div", ids, TILE), nodes.op("Mod", ids, TILE)

    def gather(tensor: ir.Value, *middle: np.ndarray) -> ir.Value:
        zeros = [0] * len(middle)
        grid = np.stack([0 * middle[0], *middle, 0 * middle[0]], axis=-1)
        ends = nodes.op(
            "Add", nodes.op("Mul", panel, [1, *zeros, 0]), nodes.op("Mul", row, [0, *zeros, 1])
        )
        return nodes.op("GatherND", tensor, nodes.op("Add", ends, grid))

    block, lane = np.indices((blocks, lanes))
    # [batch, length, blocks, 32 / L, L]
    values = nodes.cast(gather(matrix.weight, block, lane), FLOAT)
    if matrix.scale is not None:
        scale = gather(matrix.scale, block[:, :1] * TILE // GROUP_SIZE)
        values = _dequantised(nodes, values, nodes.op("Unsqueeze", scale, [-1]))
    return nodes.op("Slice", nodes.op("Reshape", values, [0, 0, -1]), [0], [columns], [-1])


def _attribute(nodes: Nodes, name: str) -> ir.Value:
    return nodes.op("Constant", value_int=ir.RefAttr("value_int", name, ir.AttributeType.INT))


def _size(nodes: Nodes, tensor: ir.Value, axis: int) -> ir.Value:
    return nodes.op("Gather", nodes.op("Shape", tensor), axis)


def _first(nodes: Nodes, tensor: ir.Value, count: ir.Value, axis: int) -> ir.Value:
    return nodes.op("Slice", tensor, [0], nodes.op("Unsqueeze", count, [0]), [axis])


def _product(
    nodes: Nodes, inputs: ir.Value, matrix: Matrix, blocks: ir.Value | None = None
) -> ir.Value:
    """inputs · matrixᵀ, over these blocks of its columns or all. The padding rows stay."""
    tiles = matrix.weight
    if blocks is not None:
        tiles = nodes.op("Gather", tiles, blocks, axis=1)
    tiles = nodes.cast(tiles, FLOAT)
    if matrix.scale is not None:
        if blocks is None:
            blocks = nodes.op("Range", 0, _size(nodes, tiles, 1), 1)
        columns = nodes.op("Mul", nodes.cast(blocks, ir.DataType.INT64), TILE)
        groups = nodes.op("Div", columns, _attribute(nodes, "group_size"))
        scale = nodes.op("Gather", matrix.scale, groups, axis=1)
        tiles = _dequantised(nodes, tiles, nodes.op("Unsqueeze", scale, [2, 4]))
    transposed = nodes.op("Flatten", nodes.op("Transpose", tiles, perm=[1, 2, 4, 0, 3]), axis=3)
    return nodes.op("MatMul", inputs, _first(nodes, transposed, _size(nodes, inputs, -1), 0))


def _function(
    name: str,
    overload: str,
    inputs: Mapping[str, ir.Value],
    nodes: Nodes,
    outputs: Sequence[ir.Value],
    attributes: Mapping[str, ir.AttributeType],
) -> ir.Function:
    graph = ir.Graph(list(inputs.values()), outputs, nodes=nodes.nodes, opset_imports=OPSETS)
    declared = [ir.Attr(key, kind, None) for key, kind in attributes.items()]
    return ir.Function(contract.DOMAIN, name, overload, graph=graph, attributes=declared)


def _matrix(inputs: Mapping[str, ir.Value], prefix: str, precision: str) -> Matrix:
    return Matrix(
        inputs[f"{prefix}weight"], None if precision in DTYPES else inputs[f"{prefix}scale"]
    )


def linear_function(precision: str) -> ir.Function:
    nodes = Nodes()
    inputs = {name: ir.Value(name=name) for name in contract.LINEAR_INPUTS}
    padded = _product(nodes, inputs["hidden"], _matrix(inputs, "", precision))
    output = _first(nodes, padded, _attribute(nodes, "features"), -1)
    attributes = dict.fromkeys(("features", "group_size"), ir.AttributeType.INT)
    return _function(contract.LINEAR_OP, precision, inputs, nodes, [output], attributes)


def attention_function() -> ir.Function:
    nodes = Nodes()
    inputs = {name: ir.Value(name=name) for name in contract.ATTENTION_INPUTS}
    *leading, bias = inputs.values()
    queries = nodes.op("Concat", nodes.op("Shape", inputs["query"], start=1, end=2), [1], axis=0)
    attributes = dict.fromkeys(
        ("num_heads", "kv_num_heads", "local_window_size"), ir.AttributeType.INT
    ) | {"scale": ir.AttributeType.FLOAT}
    outputs = nodes.many(
        3,
        "GroupQueryAttention",
        *leading,
        nodes.cast(_size(nodes, bias, 1), ir.DataType.INT32),
        *[None] * 3,  # its own rotation
        nodes.op("Expand", nodes.op("Unsqueeze", bias, [1, 2]), queries),
        domain=MICROSOFT,
        overload="",
        **{name: ir.RefAttr(name, name, kind) for name, kind in attributes.items()},
    )
    return _function(contract.ATTENTION_OP, "", inputs, nodes, outputs, attributes)


def experts_function(precision: str, forms: Sequence[Form]) -> ir.Function:
    """Loops over the routed experts. Were any weight unpacked outside that loop, ONNX Runtime
    would fold it into a constant, and hold every expert in fp32.
    """
    nodes = Nodes()
    inputs = {name: ir.Value(name=name) for name in contract.EXPERTS_INPUTS}
    hidden = nodes.op("Flatten", inputs["hidden"], axis=-1)
    chosen = nodes.op("Flatten", inputs["experts"], axis=-1)
    routing = nodes.op("Flatten", inputs["routing"], axis=-1)
    routed = nodes.op("Unique", chosen)

    body = nodes.subgraph()
    turn = typed("turn", ir.DataType.INT64, [])
    going = typed("going", ir.DataType.BOOL, [])
    total = typed("total", FLOAT, None)
    expert = body.op("Gather", routed, turn)
    slots = body.op("Transpose", body.op("NonZero", body.op("Equal", chosen, expert)))
    tokens = body.op("Slice", slots, [0], [1], [1])

    def project(values: ir.Value, name: str, form: Form) -> ir.Value:
        own = _matrix(inputs, f"{name}_", precision).gather(body, expert)
        if form is Form.WHOLE:
            return _product(body, values, own)
        pool = _matrix(inputs, f"{name}_pool_", precision)
        blocks = body.op("Gather", inputs[f"{name}_index"], expert)
        if form is Form.POOL_FIRST:
            return _product(body, _product(body, values, pool.gather(body, blocks)), own)
        return _product(body, _product(body, values, own), pool, blocks)

    rows = body.op("GatherND", hidden, tokens)
    gate, up = project(rows, "gate", forms[0]), project(rows, "up", forms[1])
    neurons = body.op("Mul", body.op("Mul", gate, body.op("Sigmoid", gate)), up)
    result = _first(body, project(neurons, "down", forms[2]), _size(body, hidden, 1), 1)
    weights = body.op("Unsqueeze", body.op("GatherND", routing, slots), [1])
    added = body.op("ScatterND", total, tokens, body.op("Mul", result, weights), reduction="add")
    outputs = [body.op("Identity", going), added]
    loop = ir.Graph([turn, going, total], outputs, nodes=body.nodes, name="one_expert")

    zeros = nodes.op("ConstantOfShape", nodes.op("Shape", hidden))
    summed = nodes.op("Loop", _size(nodes, routed, 0), np.array(True), zeros, body=loop)
    output = nodes.op("Reshape", summed, nodes.op("Shape", inputs["hidden"]))
    attributes = {
        "width": ir.AttributeType.INT,
        "group_size": ir.AttributeType.INT,
        "activation": ir.AttributeType.STRING,
    }
    overload = experts_overload(precision, forms)
    return _function(contract.EXPERTS_OP, overload, inputs, nodes, [output], attributes)


def experts_overload(precision: str, forms: Sequence[Form]) -> str:
    return "_".join([precision, *(form.value for form in forms)])
