"""A checkpoint's norms and linear modules, as nodes."""

from collections.abc import Sequence

import onnx_ir as ir
import torch

from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.linears import Linear
from mobe_converters.onnx_export.functions import Matrix
from mobe_converters.onnx_export.graph import ModelGraph
from mobe_converters.onnx_export.packing import Packer


class Modules:
    def __init__(self, checkpoint: Checkpoint, packer: Packer, graph: ModelGraph) -> None:
        self.checkpoint, self.packer, self.graph = checkpoint, packer, graph

    def has(self, name: str) -> bool:
        return name in self.checkpoint.shapes

    def weight(self, name: str, scale: float = 1.0) -> ir.Value:
        """In fp32."""
        return self.graph.weight(name, self.checkpoint.tensor(name).float() * scale)

    def norm(self, hidden: ir.Value, module: str, scale: float = 1.0) -> ir.Value:
        norm = self.checkpoint.skeleton.get_submodule(module)
        weight = self.weight(f"{module}.weight", scale)
        if isinstance(norm, torch.nn.LayerNorm):
            bias = self.weight(f"{module}.bias", scale)
            return self.graph.op("LayerNormalization", hidden, weight, bias, epsilon=norm.eps)
        epsilon = float(norm.variance_epsilon)
        return self.graph.op("RMSNormalization", hidden, weight, epsilon=epsilon)

    def scores(self, hidden: ir.Value, module: str) -> ir.Value:
        """A router's product, always in fp32: a flipped choice costs more than the bytes."""
        graph, name = self.graph, f"{module}.weight"
        weight = graph.weight(name, self.checkpoint.tensor(name).float().mT)
        scores = graph.op("MatMul", hidden, weight)
        if self.has(f"{module}.bias"):
            return graph.op("Add", scores, self.weight(f"{module}.bias"))
        return scores

    def matrix(self, layer: int | None, linear: Linear) -> Matrix:
        return self.graph.matrix(linear.name, self.packer.linear(layer, linear))

    def linears(self, hidden: ir.Value, layer: int, linear: Linear) -> Sequence[ir.Value]:
        """Several modules' outputs, from one product."""
        graph, sizes = self.graph, linear.sizes(self.checkpoint)
        output = graph.linear(hidden, self.matrix(layer, linear), sum(sizes))
        names = [f"{module}.bias" for module in linear.modules]
        if any(map(self.has, names)):
            biases = [
                self.checkpoint.tensor(name).float() if self.has(name) else torch.zeros(size)
                for name, size in zip(names, sizes, strict=True)
            ]
            output = graph.op("Add", output, graph.weight(f"{linear.name}.bias", torch.cat(biases)))
        if len(sizes) == 1:
            return [output]
        return graph.many(len(sizes), "Split", output, sizes, axis=-1)

    def to_residual(self, values: ir.Value) -> ir.Value:
        """Not folded into the weights: in their own 16-bit type they then stay exact."""
        return self.graph.scaled(values, self.checkpoint.decoder.residual_scale)
