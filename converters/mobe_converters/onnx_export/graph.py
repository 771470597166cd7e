"""A model under construction: weights go to the data file as they come, and are not kept."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor

from mobe_converters.geometry import PROJECTIONS, Geometry
from mobe_converters.onnx_export.functions import (
    FLOAT,
    OPSETS,
    ExpertsKind,
    Form,
    Layout,
    Matrix,
    attention_function,
    experts_function,
    linear_function,
    lookup_function,
)
from mobe_converters.onnx_export.nodes import Nodes, typed
from mobe_converters.onnx_export.packing import Packed, PackedProjection, integer_bits
from mobe_converters.quantising.grid import GROUP_SIZE, ZERO_POINT, grid, padded
from mobe_runtime import contract
from mobe_runtime.errors import MobeError

_IR_VERSION = 11
ALIGNMENT = 4096  # a page, so that each tensor is mapped and used in place


class ModelGraph(Nodes):
    def __init__(self, data: BinaryIO) -> None:
        super().__init__()
        self.initializers: list[ir.Value] = []
        self._data = data
        self._optional_inputs: list[ir.Value] = []
        self._levels: dict[int, ir.Value] = {}
        self._pools: dict[str, Matrix] = {}
        self._functions: dict[tuple[str, str], ir.Function] = {}

    def weight(self, name: str, tensor: torch.Tensor) -> ir.Value:
        array = TorchTensor(tensor.contiguous()).numpy()
        self._data.write(bytes(-self._data.tell() % ALIGNMENT))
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

    def optional_input(self, name: str) -> ir.Value:
        """One integer, which is 0 unless the caller gives it."""
        value = typed(name, ir.DataType.INT64, [1])
        value.const_value = ir.tensor(np.zeros(1, np.int64), name=name)
        self._optional_inputs.append(value)
        self.initializers.append(value)
        return value

    def _levels_of(self, bits: int) -> ir.Value:
        if bits not in self._levels:
            name, table = f"levels.int{bits}", (grid(bits).levels + ZERO_POINT).byte().numpy()
            self._levels[bits] = ir.val(name, const_value=ir.tensor(table, name=name))
            self.initializers.append(self._levels[bits])
        return self._levels[bits]

    def matrix(self, name: str, packed: Packed) -> Matrix:
        floats = packed.weight if packed.scale is None else packed.scale
        if not all(bound.isfinite() for bound in floats.aminmax()):
            raise MobeError(
                f"{name} has weights too large for {packed.encoding}. Use --precision fp32."
            )
        weight = self.weight(f"{name}.weight", packed.weight)
        scale = None if packed.scale is None else self.weight(f"{name}.scale", packed.scale)
        bits = integer_bits(packed.encoding)
        levels = self._levels_of(bits) if bits and bits < 8 else None
        return Matrix(weight, scale, levels, packed.encoding)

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
        /,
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

    def look_up(self, ids: ir.Value, matrix: Matrix, rows: int, features: int) -> ir.Value:
        assert matrix.weight.shape is not None
        key, sizes = (contract.LOOKUP_OP, matrix.encoding), matrix.weight.shape.numpy()[1:3]
        self._define(key, lambda: lookup_function(matrix.encoding, *sizes))
        return self._call(*key, [ids, *matrix.inputs], features, rows=rows, features=features)

    def linear(self, hidden: ir.Value, matrix: Matrix, features: int, heads: int = 1) -> ir.Value:
        """With `heads`, each has its own run of the input, the matrix's rows and the output."""
        by_head = {"heads": heads} if heads > 1 else {}
        key = (contract.LINEAR_OP, "_".join([matrix.encoding, *by_head]))
        self._define(key, lambda: linear_function(key[1], matrix.encoding, bool(by_head)))
        inputs = [hidden, *matrix.inputs]
        return self._call(*key, inputs, heads * features, features=features, **by_head)

    def attention(self, given: Mapping[str, ir.Value], **attributes: Any) -> Sequence[ir.Value]:
        """The attended values, the present keys and, unless they are latent, the present values."""
        latent, cache = "value" not in given, given["past_key"].dtype or FLOAT
        key = (contract.ATTENTION_OP, "latent" * latent + "_fp16" * (cache != FLOAT))
        self._define(key, lambda: attention_function(key[1], latent, cache))
        inputs = map(given.get, contract.ATTENTION_INPUTS)
        outputs = self.many(
            3 - latent, key[0], *inputs, domain=contract.DOMAIN, overload=key[1], **attributes
        )
        outputs[0].dtype, outputs[0].shape = FLOAT, ir.Shape([None] * 3)
        for present in outputs[1:]:
            present.dtype, present.shape = cache, ir.Shape([None] * 4)
        return outputs

    def experts(
        self,
        name: str,
        routed: Sequence[ir.Value],
        projections: Iterable[PackedProjection],
        geometry: Geometry,
        biases: torch.Tensor | None = None,
        clamping: tuple[float, float] | None = None,
    ) -> ir.Value:
        """`routed` is the hidden states, the chosen experts and their weights.

        `biases` are gate's and up's, and `clamping` the slope and the limit of that activation.
        """
        inputs: list[ir.Value | None] = list(routed)
        layouts = []
        attributes: dict[str, object] = {"activation": "silu"}
        if clamping:
            slope, limit = map(float, clamping)
            attributes = {"activation": "clamped", "slope": slope, "limit": limit}
        for projection, packed in zip(PROJECTIONS, projections, strict=True):
            prefix = f"{name}.{projection}"
            inputs += self.matrix(prefix, packed.own).inputs
            if packed.pool is None or packed.usage is None:
                inputs += [None] * (len(contract.MATRIX_INPUTS) + 1)
                layouts.append(Layout(Form.WHOLE, packed.own.encoding))
                continue
            owner = packed.owner or prefix
            if owner not in self._pools:
                self._pools[owner] = self.matrix(f"{owner}.pool", packed.pool())
            inputs += [*self._pools[owner].inputs, self.weight(f"{prefix}.usage", packed.usage)]
            form = Form.POOL_FIRST if geometry.pool_first(projection) else Form.POOL_LAST
            encodings = packed.own.encoding, self._pools[owner].encoding
            layouts.append(Layout(form, *encodings, packed.activation or ""))
            if packed.activation:
                attributes[f"{projection}_basis_activation"] = packed.activation
        if biases is not None:
            inputs.append(self.weight(f"{name}.biases", padded(biases.float(), -1)))
        kind = ExpertsKind(tuple(layouts), biases is not None, bool(clamping))
        key = (contract.EXPERTS_OP, kind.overload)
        self._define(key, lambda: experts_function(kind))
        return self._call(*key, inputs, geometry.hidden, width=geometry.width, **attributes)

    def model(
        self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], properties: dict[str, str]
    ) -> ir.Model:
        graph = ir.Graph(
            [*inputs, *self._optional_inputs],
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
