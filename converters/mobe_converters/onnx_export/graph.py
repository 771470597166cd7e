"""A model under construction: weights go to the data file as they come, and are not kept."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor

from mobe_converters.factoring.factors import Factors
from mobe_converters.geometry import PROJECTIONS, Geometry
from mobe_converters.onnx_export.functions import (
    FLOAT,
    OPSETS,
    Form,
    Matrix,
    attention_function,
    experts_function,
    experts_overload,
    linear_function,
)
from mobe_converters.onnx_export.nodes import Nodes
from mobe_converters.onnx_export.packing import GROUP_SIZE, Packed, pack, pack_projection
from mobe_runtime import contract
from mobe_runtime.errors import MobeError

_IR_VERSION = 11
_ALIGNMENT = 4096  # a page, so that each tensor is mapped and used in place


class ModelGraph(Nodes):
    def __init__(self, data: BinaryIO, precision: str) -> None:
        super().__init__()
        self.initializers: list[ir.Value] = []
        self._data = data
        self._precision = precision
        self._functions: dict[tuple[str, str], ir.Function] = {}

    def weight(self, name: str, tensor: torch.Tensor) -> ir.Value:
        array = TorchTensor(tensor.contiguous()).numpy()
        self._data.write(bytes(-self._data.tell() % _ALIGNMENT))
        stored = ir.ExternalTensor(
            Path(self._data.name).name,
            self._data.tell(),
            array.nbytes,
            ir.DataType.from_numpy(array.dtype),
            shape=ir.Shape(array.shape),
            name=name,
        )
        self._data.write(array.view(np.uint8).data)
        value = ir.val(name, stored.dtype, stored.shape, const_value=stored)
        self.initializers.append(value)
        return value

    def _store(self, name: str, packed: Packed) -> Matrix:
        floats = packed.weight if packed.scale is None else packed.scale
        if any(bound.isinf() for bound in floats.aminmax()):
            raise MobeError(
                f"{name} has weights too large for {self._precision}. Use --precision fp32."
            )
        weight = self.weight(f"{name}.weight", packed.weight)
        if packed.scale is None:
            return Matrix(weight, None)
        return Matrix(weight, self.weight(f"{name}.scale", packed.scale))

    def matrix(self, name: str, weight: torch.Tensor) -> Matrix:
        return self._store(name, pack(weight, self._precision))

    def _define(self, key: tuple[str, str], body: Callable[[], ir.Function]) -> None:
        """`key` is an operator and its overload. Its body is built at the first use."""
        if key not in self._functions:
            self._functions[key] = body()

    def _call(
        self,
        op_type: str,
        overload: str,
        inputs: Sequence[ir.Value | None],
        size: int,
        **rest: object,
    ) -> ir.Value:
        output = self.op(
            op_type,
            *inputs,
            domain=contract.DOMAIN,
            overload=overload,
            group_size=GROUP_SIZE,
            **rest,
        )
        # The library infers no shapes.
        output.dtype, output.shape = FLOAT, ir.Shape([None, None, size])
        return output

    def linear(self, hidden: ir.Value, matrix: Matrix, features: int) -> ir.Value:
        key = (contract.LINEAR_OP, self._precision)
        self._define(key, lambda: linear_function(self._precision))
        return self._call(*key, [hidden, matrix.weight, matrix.scale], features, features=features)

    def attention(self, inputs: Sequence[ir.Value], **attributes: Any) -> Sequence[ir.Value]:
        """The attended values, and the present keys and values."""
        key = (contract.ATTENTION_OP, "")
        self._define(key, attention_function)
        outputs = self.many(3, key[0], *inputs, domain=contract.DOMAIN, **attributes)
        for output, rank in zip(outputs, (3, 4, 4), strict=True):
            output.dtype, output.shape = FLOAT, ir.Shape([None] * rank)
        return outputs

    def experts(
        self,
        name: str,
        routed: Sequence[ir.Value],
        stored: Mapping[str, torch.Tensor | Factors],
        geometry: Geometry,
    ) -> ir.Value:
        """`routed` is the hidden states, the chosen experts and their weights."""
        inputs: list[ir.Value | None] = list(routed)
        forms = []
        for projection in PROJECTIONS:
            prefix, pool_first = f"{name}.{projection}", geometry.pool_first(projection)
            packed = pack_projection(stored[projection], pool_first, self._precision)
            own = self._store(prefix, packed.own)
            inputs += [own.weight, own.scale]
            if packed.pool is None or packed.index is None:
                inputs += [None, None, None]
                forms.append(Form.WHOLE)
            else:
                pool = self._store(f"{prefix}.pool", packed.pool)
                inputs += [pool.weight, pool.scale, self.weight(f"{prefix}.index", packed.index)]
                forms.append(Form.POOL_FIRST if pool_first else Form.POOL_LAST)
        key = (contract.EXPERTS_OP, experts_overload(self._precision, forms))
        self._define(key, lambda: experts_function(self._precision, forms))
        return self._call(*key, inputs, geometry.hidden, width=geometry.width, activation="silu")

    def model(
        self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], properties: dict[str, str]
    ) -> ir.Model:
        graph = ir.Graph(
            inputs,
            outputs,
            nodes=self.nodes,
            initializers=self.initializers,
            opset_imports=OPSETS | {contract.DOMAIN: contract.DOMAIN_VERSION},
            name="decoder",
        )
        return ir.Model(
            graph,
            ir_version=_IR_VERSION,
            producer_name="mobe-export",
            functions=list(self._functions.values()),
            metadata_props=properties,
        )
