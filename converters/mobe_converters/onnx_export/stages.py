"""A model as a pipeline of graphs over one data file. The later ones travel in the first."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx
from onnx import helper

from mobe_runtime import contract

_STATES = "states."


def states_before(layer: int) -> str:
    return f"{_STATES}{layer}"


def _with_graph(model: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    return helper.make_model(
        graph,
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        opset_imports=model.opset_import,
        functions=model.functions,
    )


def _stage(
    model: onnx.ModelProto, given: Sequence[onnx.ValueInfoProto], result: onnx.ValueInfoProto
) -> onnx.ModelProto:
    """All that makes `result` from the `given` states and the model's inputs."""
    graph, known = model.graph, {value.name for value in given}
    needed, nodes = {result.name}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output) - known:
            nodes.append(node)
            needed.update(node.input)
    made = {name for node in nodes for name in node.output}
    stage = helper.make_graph(
        nodes[::-1],
        graph.name,
        [*given, *(value for value in graph.input if value.name in needed)],
        [result, *(value for value in graph.output[1:] if value.name in made)],
        [tensor for tensor in graph.initializer if tensor.name in needed],
        value_info=[value for value in graph.value_info if value.name in made - {result.name}],
    )
    return _with_graph(model, stage)


def in_stages(model: onnx.ModelProto, firsts: Sequence[int], hidden: int) -> onnx.ModelProto:
    """`firsts` are the layers at which the stages after the first begin."""
    if not firsts:
        return model
    shape: list[int | str] = ["batch", "length", hidden]
    cuts = [
        helper.make_tensor_value_info(states_before(layer), onnx.TensorProto.FLOAT, shape)
        for layer in firsts
    ]
    results = [*cuts, model.graph.output[0]]
    first, *later = (_stage(model, cuts[:i][-1:], result) for i, result in enumerate(results))
    first.metadata_props.extend(model.metadata_props)
    text = contract.stages_text([stage.SerializeToString() for stage in later])
    first.metadata_props.add(key=contract.STAGES_KEY, value=text)
    return first


def _union[Named: (onnx.NodeProto, onnx.ValueInfoProto, onnx.TensorProto)](
    parts: Iterable[Iterable[Named]],
) -> list[Named]:
    items = {each.name: each for part in parts for each in part}
    return [each for name, each in items.items() if not name.startswith(_STATES)]


def whole_model(path: Path) -> onnx.ModelProto:
    """A file's stages as one graph, without its weights."""
    first = onnx.load(path, format="protobuf", load_external_data=False)
    properties = {entry.key: entry.value for entry in first.metadata_props}
    later = map(onnx.load_from_string, contract.later_stages(properties, path))
    graphs = [first.graph, *(stage.graph for stage in later)]
    graph = helper.make_graph(
        _union(each.node for each in graphs),
        first.graph.name,
        _union(each.input for each in graphs),
        _union([graphs[-1].output[:1], *(each.output for each in graphs)]),
        _union(each.initializer for each in graphs),
        value_info=_union(each.value_info for each in graphs),
    )
    whole = _with_graph(first, graph)
    whole.metadata_props.extend(p for p in first.metadata_props if p.key != contract.STAGES_KEY)
    return whole
