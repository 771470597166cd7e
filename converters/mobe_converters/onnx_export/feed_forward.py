"""A layer's feed-forward block: dense, or routed experts with any shared ones."""

import onnx_ir as ir

from mobe_converters.checkpoints.linears import dense_linears
from mobe_converters.checkpoints.names import layer_prefix
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.onnx_export.modules import Modules
from mobe_converters.onnx_export.routing import route


def _dense(modules: Modules, hidden: ir.Value, layer: int) -> ir.Value:
    graph, (gate_and_up, down) = modules.graph, dense_linears(modules.checkpoint, layer)
    gate, up = modules.linears(hidden, layer, gate_and_up)
    neurons = graph.op("Mul", graph.op("Mul", gate, graph.op("Sigmoid", gate)), up)
    output = modules.linears(neurons, layer, down)[0]
    share = f"{modules.checkpoint.block(layer)}.shared_expert_gate"
    if modules.has(f"{share}.weight"):
        output = graph.op("Mul", output, graph.op("Sigmoid", modules.scores(hidden, share)))
    return modules.to_residual(output)


def _routed(modules: Modules, hidden: ir.Value, layer: int) -> ir.Value:
    checkpoint, graph = modules.checkpoint, modules.graph
    block, decoder, geometry = checkpoint.block(layer), checkpoint.decoder, checkpoint.geometry
    router = f"{block}.{checkpoint.family.router}"
    name = f"{router}.e_score_correction_bias"
    bias = modules.weight(name) if modules.has(name) else None
    chosen, weights = route(graph, modules.scores(hidden, router), bias, decoder.routing, geometry)
    weights = graph.scaled(weights, decoder.routing.scale * decoder.residual_scale)
    output = graph.experts(
        f"{layer_prefix(layer)}.experts",
        [hidden, chosen, weights],
        (modules.packer.projection(layer, name) for name in PROJECTIONS),
        geometry,
        checkpoint.neuron_biases(layer),
        decoder.clamped_gating,
    )
    if not modules.has(name := f"{block}.experts.down_proj_bias"):
        return output
    biases = graph.op("Gather", modules.weight(name), chosen)
    summed = graph.op("MatMul", graph.op("Unsqueeze", weights, [2]), biases)
    return graph.op("Add", output, graph.op("Squeeze", summed, [2]))


def feed_forward(modules: Modules, hidden: ir.Value, layer: int) -> ir.Value:
    if layer not in modules.checkpoint.moe_layers:
        return _dense(modules, hidden, layer)
    output = _routed(modules, hidden, layer)
    if dense_linears(modules.checkpoint, layer):
        return modules.graph.op("Add", output, _dense(modules, hidden, layer))
    return output
