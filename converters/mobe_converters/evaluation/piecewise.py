"""An ONNX file that is too large to load, run a layer at a time."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper

from mobe_converters.devices import memory_bytes
from mobe_converters.onnx_export.stages import whole_model
from mobe_runtime import contract
from mobe_runtime.decoder import first_inputs
from mobe_runtime.sessions import open_session, reporting

_LOADED_SHARE = 0.25  # of the memory
Values = dict[str, np.ndarray]


def is_too_large(path: Path) -> bool:
    size = sum(file.stat().st_size for file in (path, contract.data_path(path)) if file.exists())
    return size > _LOADED_SHARE * memory_bytes(torch.device("cpu"))


class PiecewiseRun:
    """Cuts the graph where its nodes' scope changes. `taps` names each layer's routing."""

    def __init__(self, path: Path, windows: torch.Tensor, taps: Mapping[int, str]) -> None:
        self._path, self._windows, self._taps = path, windows, taps
        self._model = whole_model(path)
        self.routing: dict[int, torch.Tensor] = {}

    def _inputs(self, window: torch.Tensor) -> Values:
        values = first_inputs(window.numpy())
        for value in self._model.graph.input:
            if value.name.startswith(contract.PAST):
                _, heads, _, size = (axis.dim_value for axis in value.type.tensor_type.shape.dim)
                dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
                values[value.name] = np.zeros((1, heads, 0, size), dtype)
        return values

    def _run(
        self, nodes: list[onnx.NodeProto], wanted: set[str], windows: list[Values]
    ) -> Iterator[Values]:
        """For each window, those of the nodes' outputs that are wanted."""
        model, read = self._model, {name for node in nodes for name in node.input}
        given = {name: array for name, array in windows[0].items() if name in read}
        # ONNX Runtime would widen an fp16 cache that nothing reads.
        wanted = wanted | {each.name for each in model.graph.output}
        outputs = [name for node in nodes for name in node.output if name in wanted]
        graph = helper.make_graph(
            nodes,
            "piece",
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
                )
                for name, array in given.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [each for each in model.graph.initializer if each.name in read - given.keys()],
            value_info=[each for each in model.graph.value_info if each.name not in given],
        )
        piece = helper.make_model(
            graph,
            ir_version=model.ir_version,
            opset_imports=model.opset_import,
            functions=model.functions,
        )
        session = open_session(self._path, graph=piece.SerializeToString())
        for values in windows:
            with reporting("run", self._path):
                results = session.run(outputs, {name: values[name] for name in given})
            yield dict(zip(outputs, results, strict=True))

    def logits(self) -> Iterator[torch.Tensor]:
        scopes = groupby(self._model.graph.node, lambda node: node.name.rpartition("/")[0])
        pieces = [list(nodes) for _, nodes in scopes]
        windows = [self._inputs(window) for window in self._windows.split(1)]
        while len(pieces) > 1:
            nodes = pieces.pop(0)
            later = {name for piece in pieces for node in piece for name in node.input}
            later.update(self._taps.values())
            for values, made in zip(windows, [*self._run(nodes, later, windows)], strict=True):
                values |= made
                for name in values.keys() - later:
                    del values[name]
        for layer, name in self._taps.items():
            self.routing[layer] = torch.from_numpy(np.concatenate([w[name][0] for w in windows]))
        for made in self._run(pieces[0], {contract.LOGITS}, windows):
            yield torch.from_numpy(made[contract.LOGITS][0])
