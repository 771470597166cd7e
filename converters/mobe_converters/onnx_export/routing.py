"""From a router's logits to each token's experts and their weights, in standard operators."""

import numpy as np
import onnx_ir as ir

from mobe_converters.families.declaration import Routing
from mobe_converters.geometry import Geometry
from mobe_converters.onnx_export.nodes import Nodes

_EXCLUDED = -np.inf


def _in_best_groups(nodes: Nodes, scores: ir.Value, routing: Routing) -> ir.Value:
    grouped = nodes.op("Reshape", scores, [0, 0, routing.groups, -1])
    leaders, _ = nodes.many(2, "TopK", grouped, [routing.group_leaders])
    totals = nodes.op("ReduceSum", leaders, [-1])
    _, kept = nodes.many(2, "TopK", totals, [routing.kept_groups], axis=2)
    is_kept = nodes.op(
        "Equal", nodes.op("Transpose", kept, perm=[0, 1, 3, 2]), _column(routing.groups)
    )
    is_kept = nodes.op("ReduceSum", nodes.cast(is_kept, ir.DataType.FLOAT), [-1])
    masked = nodes.op("Where", nodes.cast(is_kept, ir.DataType.BOOL), grouped, _EXCLUDED)
    return nodes.op("Reshape", masked, [0, 0, -1])


def _column(count: int) -> np.ndarray:
    return np.arange(count)[:, None]


def _within_margin(
    nodes: Nodes, logits: ir.Value, margin: float, geometry: Geometry
) -> tuple[ir.Value, ir.Value]:
    """Each pick's weight is a softmax over the remaining logits that are close to its own."""
    picks, weights, left, sizes = [], [], logits, nodes.op("Abs", logits)
    for _ in range(geometry.top_k):
        best, pick = nodes.many(2, "TopK", left, [1])
        gaps = nodes.op("Div", nodes.op("Sub", best, logits), nodes.op("Max", sizes, best))
        close = nodes.op("Where", nodes.op("Greater", gaps, float(margin)), _EXCLUDED, left)
        picks.append(pick)
        weights.append(nodes.op("GatherElements", nodes.op("Softmax", close), pick, axis=-1))
        left = nodes.op(
            "Where", nodes.op("Equal", pick, np.arange(geometry.experts)), _EXCLUDED, left
        )
    return nodes.op("Concat", *picks, axis=-1), nodes.op("Concat", *weights, axis=-1)


def route(
    nodes: Nodes, logits: ir.Value, bias: ir.Value | None, routing: Routing, geometry: Geometry
) -> tuple[ir.Value, ir.Value]:
    """The experts and their weights, before `routing.scale`. `bias` sways only the choice."""
    if routing.scores == "margin":
        return _within_margin(nodes, logits, routing.margin, geometry)
    grouped = routing.kept_groups < routing.groups
    if routing.scores == "softmax" and routing.renormalise and not grouped and bias is None:
        best, chosen = nodes.many(2, "TopK", logits, [geometry.top_k])
        return chosen, nodes.op("Softmax", best)
    scores = nodes.op(routing.scores.capitalize(), logits)
    ranked = scores if bias is None else nodes.op("Add", scores, bias)
    if grouped:
        ranked = _in_best_groups(nodes, ranked, routing)
    weights, chosen = nodes.many(2, "TopK", ranked, [geometry.top_k])
    if bias is not None:
        weights = nodes.op("GatherElements", scores, chosen, axis=-1)
    if routing.renormalise:
        weights = nodes.op(
            "Div", weights, nodes.op("Add", nodes.op("ReduceSum", weights, [-1]), 1e-20)
        )
    return chosen, weights
