"""A short way to write ONNX nodes."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

OPSET = 23

# Python numbers and lists become constants: integers in int64, and floats in fp32.
Operand = ir.Value | np.ndarray | float | Sequence[int] | None


def typed(name: str, dtype: ir.DataType, shape: Sequence[int | str | None] | None) -> ir.Value:
    dimensions = None if shape is None else ir.Shape(shape)
    return ir.Value(name=name, type=ir.TensorType(dtype), shape=dimensions)


class Nodes:
    """Collects the nodes of one graph, in order."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self.nodes: list[ir.Node] = []
        self.scope = ""  # goes into names, so that errors and profiles say where they are
        self._numbers = numbers or count()

    def subgraph(self) -> Nodes:
        """Its names will not shadow ours."""
        return Nodes(self._numbers)

    def _value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        array = np.asarray(operand, np.float32 if isinstance(operand, float) else None)
        return self.op("Constant", value=ir.tensor(array))

    def many(
        self,
        outputs: int,
        op_type: str,
        *operands: Operand,
        domain: str = "",
        overload: str = "",
        **attributes: Any,
    ) -> Sequence[ir.Value]:
        inputs = [self._value(operand) for operand in operands]
        name = f"{self.scope}{op_type}_{next(self._numbers)}"
        node = ir.node(
            op_type,
            inputs,
            attributes,
            domain=domain,
            overload=overload,
            name=name,
            outputs=[ir.Value(name=f"{name}.{position}") for position in range(outputs)],
        )
        self.nodes.append(node)
        return node.outputs

    def op(self, op_type: str, *operands: Operand, **keywords: Any) -> ir.Value:
        return self.many(1, op_type, *operands, **keywords)[0]

    def scaled(self, value: ir.Value, scale: float) -> ir.Value:
        return value if scale == 1 else self.op("Mul", value, float(scale))

    def cast(self, operand: Operand, dtype: ir.DataType) -> ir.Value:
        return self.op("Cast", operand, to=dtype.value)
