"""Our operators in standard ones, for ONNX Runtime without the library and for other engines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import chain

import numpy as np
import onnx_ir as ir

from mobe_converters.geometry import PROJECTIONS
from mobe_converters.onnx_export.nodes import OPSET, Nodes, typed
from mobe_converters.onnx_export.packing import FIELDS, integer_bits
from mobe_converters.quantising.grid import GROUP_SIZE, ZERO_POINT, rotation
from mobe_runtime import contract
from mobe_runtime.contract import TILE

FLOAT = ir.DataType.FLOAT
MICROSOFT = "com.microsoft"
OPSETS = {"": OPSET, MICROSOFT: 1}
_LARGEST_HALF = 65504.0


class Form(Enum):
    WHOLE = "whole"
    POOL_FIRST = "pool_first"
    POOL_LAST = "pool_last"


@dataclass(frozen=True)
class Matrix:
    """A packed matrix in a graph."""

    weight: ir.Value
    scale: ir.Value | None
    levels: ir.Value | None
    encoding: str

    @property
    def inputs(self) -> list[ir.Value | None]:
        return [self.weight, self.scale, self.levels]

    def gather(self, nodes: Nodes, indices: ir.Value) -> Matrix:
        scale = self.scale and nodes.op("Gather", self.scale, indices)
        return replace(self, weight=nodes.op("Gather", self.weight, indices), scale=scale)


@dataclass(frozen=True)
class Layout:
    """Of one projection."""

    form: Form
    own: str  # encodings
    pool: str = ""
    activation: str = ""  # of the mix form


@dataclass(frozen=True)
class ExpertsKind:
    """Each has its own function body."""

    layouts: tuple[Layout, ...]
    biased: bool
    clamped: bool

    @property
    def overload(self) -> str:
        parts = ((each.form.value, each.own, each.pool, each.activation) for each in self.layouts)
        return "_".join(
            filter(None, chain(*parts, ["biased" * self.biased, "clamped" * self.clamped]))
        )


def _unpacked(nodes: Nodes, planes: ir.Value, matrix: Matrix, axis: int) -> ir.Value:
    """Values from the matrix's planes, which lie along `axis`, counted from the end."""
    bits = integer_bits(matrix.encoding)
    if bits and bits < 8:
        lanes, first, codes = np.arange(8), 0, None
        for width in FIELDS[bits]:
            shifts = (lanes // width * width).astype(np.uint8).reshape(-1, *[1] * (-axis - 1))
            field = nodes.op("Gather", planes, first + lanes % width, axis=axis)
            field = nodes.op("BitShift", field, shifts, direction="RIGHT")
            field = nodes.op("BitwiseAnd", field, np.array(2**width - 1, np.uint8))
            if codes is not None:
                field = nodes.op("BitShift", field, np.array(first, np.uint8), direction="LEFT")
                field = nodes.op("BitwiseOr", field, codes)
            codes, first = field, first + width
        planes = nodes.op("Gather", matrix.levels, nodes.cast(codes, ir.DataType.INT32))
    return nodes.cast(planes, FLOAT)


def _dequantised(nodes: Nodes, levels: ir.Value, scale: ir.Value) -> ir.Value:
    return nodes.op("Mul", nodes.op("Sub", levels, float(ZERO_POINT)), nodes.cast(scale, FLOAT))


def _rotated(nodes: Nodes, values: ir.Value) -> ir.Value:
    """The last axis is of whole tiles."""
    blocks = nodes.op("MatMul", nodes.op("Reshape", values, [-1, TILE]), rotation().numpy())
    return nodes.op("Reshape", blocks, nodes.op("Shape", values))


def _rows(nodes: Nodes, matrix: Matrix, ids: ir.Value, blocks: int, lanes: int) -> ir.Value:
    """With their padding."""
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
    values = _unpacked(nodes, gather(matrix.weight, block, lane), matrix, axis=-2)
    if matrix.scale is not None:
        scale = gather(matrix.scale, block[:, :1] * TILE // GROUP_SIZE)
        values = _dequantised(nodes, values, nodes.op("Unsqueeze", scale, [-1]))
    rows = nodes.op("Reshape", values, [0, 0, -1])
    return rows if matrix.scale is None else _rotated(nodes, rows)


def _attribute(nodes: Nodes, name: str) -> ir.Value:
    return nodes.op("Constant", value_int=ir.RefAttr("value_int", name, ir.AttributeType.INT))


def _float_attribute(nodes: Nodes, name: str) -> ir.Value:
    return nodes.op("Constant", value_float=ir.RefAttr("value_float", name, ir.AttributeType.FLOAT))


def _size(nodes: Nodes, tensor: ir.Value, axis: int) -> ir.Value:
    return nodes.op("Gather", nodes.op("Shape", tensor), axis)


def _first(nodes: Nodes, tensor: ir.Value, count: ir.Value, axis: int) -> ir.Value:
    return nodes.op("Slice", tensor, [0], nodes.op("Unsqueeze", count, [0]), [axis])


def _transposed(nodes: Nodes, matrix: Matrix, blocks: ir.Value | None = None) -> ir.Value:
    """[in, out], padded, of these blocks of its columns or all. Integer ones stay rotated."""
    tiles = matrix.weight
    if blocks is not None:
        tiles = nodes.op("Gather", tiles, blocks, axis=1)
    tiles = _unpacked(nodes, tiles, matrix, axis=-3)
    if matrix.scale is not None:
        if blocks is None:
            blocks = nodes.op("Range", 0, _size(nodes, tiles, 1), 1)
        columns = nodes.op("Mul", nodes.cast(blocks, ir.DataType.INT64), TILE)
        groups = nodes.op("Div", columns, _attribute(nodes, "group_size"))
        scale = nodes.op("Gather", matrix.scale, groups, axis=1)
        tiles = _dequantised(nodes, tiles, nodes.op("Unsqueeze", scale, [2, 4]))
    return nodes.op("Flatten", nodes.op("Transpose", tiles, perm=[1, 2, 4, 0, 3]), axis=3)


def _as_columns(nodes: Nodes, inputs: ir.Value, transposed: ir.Value, rotate: bool) -> ir.Value:
    """Padded and turned as the matrix's columns are."""
    missing = nodes.op("Sub", _size(nodes, transposed, 0), _size(nodes, inputs, -1))
    inputs = nodes.op("Pad", inputs, nodes.op("Mul", missing, [0, 1]), None, [-1])
    return _rotated(nodes, inputs) if rotate else inputs


def _times(nodes: Nodes, inputs: ir.Value, transposed: ir.Value, rotate: bool) -> ir.Value:
    return nodes.op("MatMul", _as_columns(nodes, inputs, transposed, rotate), transposed)


def _product(
    nodes: Nodes, inputs: ir.Value, matrix: Matrix, blocks: ir.Value | None = None
) -> ir.Value:
    """inputs · matrixᵀ, over these blocks of its columns or all. The padding rows stay."""
    return _times(nodes, inputs, _transposed(nodes, matrix, blocks), matrix.scale is not None)


def _silu(nodes: Nodes, values: ir.Value) -> ir.Value:
    return nodes.op("Mul", values, nodes.op("Sigmoid", values))


def _mixed(nodes: Nodes, pool: Matrix, weights: ir.Value, layout: Layout) -> ir.Value:
    """One expert's rows in the mix form, as [in, out]."""
    rows = nodes.op("Transpose", _transposed(nodes, pool))
    if pool.scale is not None:
        rows = _rotated(nodes, rows)
    if layout.form is Form.POOL_LAST:
        rows = nodes.op("Transpose", rows)
    shape = nodes.op("Concat", nodes.op("Shape", weights), [-1], axis=0)
    mixed = nodes.op("MatMul", weights, nodes.op("Reshape", rows, shape))
    shape = nodes.op("Concat", [-1], nodes.op("Shape", rows, start=1), axis=0)
    rows = nodes.op("Reshape", mixed, shape)
    if layout.activation != "none":
        rows = _silu(nodes, rows) if layout.activation == "silu" else nodes.op("Tanh", rows)
    return nodes.op("Transpose", rows) if layout.form is Form.POOL_FIRST else rows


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


def _matrix(inputs: Mapping[str, ir.Value], prefix: str, encoding: str) -> Matrix:
    weight, scale, levels = (inputs[prefix + name] for name in contract.MATRIX_INPUTS)
    return Matrix(weight, scale if integer_bits(encoding) else None, levels, encoding)


def _by_head(nodes: Nodes, values: ir.Value, heads: ir.Value, leading: int) -> ir.Value:
    """Splits the last axis, which comes after so many."""
    shape = nodes.op("Concat", [0] * leading, nodes.op("Unsqueeze", heads, [0]), [-1], axis=0)
    return nodes.op("Reshape", values, shape)


def _product_by_head(nodes: Nodes, hidden: ir.Value, matrix: Matrix) -> ir.Value:
    heads, transposed = _attribute(nodes, "heads"), _transposed(nodes, matrix)
    inputs = _by_head(nodes, hidden, heads, 2)
    inputs = _as_columns(nodes, inputs, transposed, matrix.scale is not None)
    matrices = _by_head(nodes, transposed, heads, 1)
    return nodes.op("Einsum", inputs, matrices, equation="blhi,iho->blho")


def linear_function(overload: str, encoding: str, has_heads: bool) -> ir.Function:
    nodes = Nodes()
    inputs = {name: ir.Value(name=name) for name in contract.LINEAR_INPUTS}
    multiply = _product_by_head if has_heads else _product
    padded = multiply(nodes, inputs["hidden"], _matrix(inputs, "", encoding))
    output = _first(nodes, padded, _attribute(nodes, "features"), -1)
    attributes = dict.fromkeys(("features", "group_size"), ir.AttributeType.INT)
    if has_heads:
        output, attributes["heads"] = nodes.op("Reshape", output, [0, 0, -1]), ir.AttributeType.INT
    return _function(contract.LINEAR_OP, overload, inputs, nodes, [output], attributes)


def lookup_function(encoding: str, blocks: int, lanes: int) -> ir.Function:
    """For a matrix whose second and third axes have those sizes."""
    nodes = Nodes()
    inputs = {name: ir.Value(name=name) for name in contract.LOOKUP_INPUTS}
    rows = _rows(nodes, _matrix(inputs, "", encoding), inputs["ids"], blocks, lanes)
    output = _first(nodes, rows, _attribute(nodes, "features"), -1)
    attributes = dict.fromkeys(("rows", "features", "group_size"), ir.AttributeType.INT)
    return _function(contract.LOOKUP_OP, encoding, inputs, nodes, [output], attributes)


def attention_function(overload: str, latent: bool, cache: ir.DataType) -> ir.Function:
    """Latent keys serve as the values too, and the result is cut to `value_size`."""
    nodes = Nodes()
    inputs = {name: ir.Value(name=name) for name in contract.ATTENTION_INPUTS}
    query, key, value, past_key, past_value, last, bias, sinks = inputs.values()
    past_key = nodes.cast(past_key, FLOAT)
    value, past_value = (key, past_key) if latent else (value, nodes.cast(past_value, FLOAT))
    queries = nodes.op("Concat", nodes.op("Shape", inputs["query"], start=1, end=2), [1], axis=0)
    attributes = dict.fromkeys(
        ("num_heads", "kv_num_heads", "local_window_size"), ir.AttributeType.INT
    ) | {"scale": ir.AttributeType.FLOAT}
    outputs = nodes.many(
        3,
        "GroupQueryAttention",
        *(query, key, value, past_key, past_value, last),
        nodes.cast(_size(nodes, bias, 1), ir.DataType.INT32),
        *[None] * 3,  # its own rotation
        nodes.op("Expand", nodes.op("Unsqueeze", bias, [1, 2]), queries),
        sinks,
        domain=MICROSOFT,
        overload="",
        **{name: ir.RefAttr(name, name, kind) for name, kind in attributes.items()},
    )
    if cache != FLOAT:
        held = (
            nodes.op("Clip", each, -_LARGEST_HALF, _LARGEST_HALF)
            for each in outputs[1 : 3 - latent]
        )
        outputs = [outputs[0], *(nodes.cast(each, cache) for each in held)]
    if latent:
        heads = _by_head(nodes, outputs[0], _attribute(nodes, "num_heads"), 2)
        kept = _first(nodes, heads, _attribute(nodes, "value_size"), -1)
        outputs = [nodes.op("Reshape", kept, [0, 0, -1]), outputs[1]]
        attributes["value_size"] = ir.AttributeType.INT
    return _function(contract.ATTENTION_OP, overload, inputs, nodes, outputs, attributes)


def _clamped_neurons(nodes: Nodes, gate: ir.Value, up: ir.Value) -> ir.Value:
    slope, limit = (_float_attribute(nodes, name) for name in ("slope", "limit"))
    gate, up = nodes.op("Min", gate, limit), nodes.op("Clip", up, nodes.op("Neg", limit), limit)
    activated = nodes.op("Mul", gate, nodes.op("Sigmoid", nodes.op("Mul", gate, slope)))
    return nodes.op("Mul", activated, nodes.op("Add", up, 1.0))


def experts_function(kind: ExpertsKind) -> ir.Function:
    """Loops over the routed experts. Were any weight unpacked outside that loop, ONNX Runtime
    would fold it into a constant, and hold every expert in fp32.
    """
    nodes, layouts = Nodes(), kind.layouts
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

    def project(values: ir.Value, name: str, layout: Layout) -> ir.Value:
        own = _matrix(inputs, f"{name}_", layout.own).gather(body, expert)
        if layout.form is Form.WHOLE:
            return _product(body, values, own)
        pool = _matrix(inputs, f"{name}_pool_", layout.pool)
        usage = body.op("Gather", inputs[f"{name}_usage"], expert)

        def through_pool(values: ir.Value) -> ir.Value:
            if layout.activation:
                return _times(body, values, _mixed(body, pool, usage, layout), rotate=False)
            if layout.form is Form.POOL_FIRST:
                return _product(body, values, pool.gather(body, usage))
            return _product(body, values, pool, usage)

        if layout.form is Form.POOL_FIRST:
            return _product(body, through_pool(values), own)
        return through_pool(_product(body, values, own))

    rows = body.op("GatherND", hidden, tokens)
    gate, up = project(rows, "gate", layouts[0]), project(rows, "up", layouts[1])
    if kind.biased:
        biases = body.op("Gather", inputs["biases"], expert)
        gate, up = (
            body.op("Add", x, body.op("Gather", biases, i)) for i, x in enumerate((gate, up))
        )
    neurons = (
        _clamped_neurons(body, gate, up) if kind.clamped else body.op("Mul", _silu(body, gate), up)
    )
    result = _first(body, project(neurons, "down", layouts[2]), _size(body, hidden, 1), 1)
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
    for name, layout in zip(PROJECTIONS, layouts, strict=True):
        if layout.activation:
            attributes[f"{name}_basis_activation"] = ir.AttributeType.STRING
    if kind.clamped:
        attributes |= dict.fromkeys(("slope", "limit"), ir.AttributeType.FLOAT)
    return _function(contract.EXPERTS_OP, kind.overload, inputs, nodes, [output], attributes)
