"""Our CUDA kernels on torch's tensors, through the operator library's C entry."""

import ctypes
import io
from collections.abc import Iterable, Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import nn

from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.geometry import PROJECTIONS, Geometry
from mobe_converters.onnx_export.graph import ModelGraph
from mobe_converters.onnx_export.packing import PackedProjection, Packer
from mobe_runtime import contract, library_path
from mobe_runtime.errors import MobeError

_Output = CFUNCTYPE(c_void_p, c_size_t, POINTER(c_int64), c_size_t)
_Scratch = CFUNCTYPE(c_void_p, c_size_t)


# As runtime/kernels/entry.h declares them.
class _Tensor(ctypes.Structure):
    _fields_ = (
        ("type", c_int32),
        ("rank", c_size_t),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
    )


class _Node(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("input_count", c_size_t),
        ("inputs", POINTER(_Tensor)),
        ("attributes", POINTER(c_char_p)),
        ("stream", c_void_p),
        ("output", _Output),
        ("scratch", _Scratch),
    )


@cache
def _entry() -> Any:
    entry = ctypes.CDLL(library_path()).mobe_run_on_cuda
    entry.restype = c_char_p
    return entry


def _described(tensor: torch.Tensor | None) -> _Tensor:
    if tensor is None:
        return _Tensor()
    shape = (c_int64 * tensor.ndim)(*tensor.shape)
    return _Tensor(from_torch_dtype(tensor.dtype), tensor.ndim, shape, tensor.data_ptr())


def _current_stream(device: torch.device) -> int:
    torch.cuda.set_device(device)
    return int(torch.cuda.current_stream(device).cuda_stream)


def run_on_cuda(
    name: str, inputs: Sequence[torch.Tensor | None], attributes: Mapping[str, object]
) -> list[torch.Tensor]:
    """An operator of docs/formats.md. It waits for nothing, so a CUDA graph can capture it."""
    inputs = [each if each is None else each.contiguous() for each in inputs]
    first, outputs, scratch = inputs[0], dict[int, torch.Tensor](), list[torch.Tensor]()
    assert first is not None
    dtype = first.dtype if first.is_floating_point() else torch.float32

    def new_output(position: int, shape: Any, rank: int) -> int:
        # Only attention has more than one: its cache.
        outputs[position] = first.new_empty(shape[:rank], dtype=torch.half if position else dtype)
        return outputs[position].data_ptr()

    def new_scratch(size: int) -> int:
        scratch.append(first.new_empty(size, dtype=torch.uint8))
        return scratch[-1].data_ptr()

    texts = [str(part).encode() for pair in attributes.items() for part in pair]
    node = _Node(
        name.encode(),
        len(inputs),
        (_Tensor * len(inputs))(*map(_described, inputs)),
        (c_char_p * (len(texts) + 1))(*texts),
        _current_stream(first.device),
        _Output(new_output),
        _Scratch(new_scratch),
    )
    if error := _entry()(ctypes.byref(node)):
        raise MobeError(error.decode())
    return [outputs[position] for position in sorted(outputs)]


class _HeldGraph(ModelGraph):
    """Keeps each weight as a tensor, in place of writing it."""

    def weight(self, name: str, tensor: torch.Tensor) -> ir.Value:
        return ir.val(name, const_value=ir.tensor(tensor.contiguous(), name=name))


class PackedExperts(nn.Module):
    """Stands in for transformers' experts module. It has no backward pass."""

    def __init__(
        self,
        projections: Iterable[PackedProjection],
        geometry: Geometry,
        device: torch.device,
        biases: torch.Tensor | None = None,
        clamping: tuple[float, float] | None = None,
    ) -> None:
        super().__init__()
        graph = _HeldGraph(io.BytesIO())
        graph.experts("experts", [], projections, geometry, biases, clamping)
        node = graph.nodes[-1]
        self._attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        held: list[Any] = [value and value.const_value for value in node.inputs]
        self._weights = [each and torch.as_tensor(each.raw, device=device) for each in held]

    @classmethod
    def of(cls, checkpoint: Checkpoint, layer: int, device: torch.device) -> PackedExperts:
        """In bf16."""
        packer = Packer(checkpoint, "bf16")
        return cls(
            (packer.projection(layer, name) for name in PROJECTIONS),
            checkpoint.geometry,
            device,
            checkpoint.neuron_biases(layer),
            checkpoint.decoder.clamped_gating,
        )

    def forward(
        self, hidden: torch.Tensor, chosen: torch.Tensor, routing: torch.Tensor
    ) -> torch.Tensor:
        inputs = [hidden, chosen, routing.float(), *self._weights]
        (output,) = run_on_cuda(contract.EXPERTS_OP, inputs, self._attributes)
        if (biases := getattr(self, "down_proj_bias", None)) is not None:
            output += (routing[..., None] * biases[chosen]).sum(-2)
        return output
