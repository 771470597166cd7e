"""One graph of a model on one device, with its part of a cache."""

import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from threading import Lock
from typing import Any

import numpy as np
import onnxruntime

from mobe_runtime import contract

Arrays = Mapping[str, np.ndarray]

_CACHE_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_SMALLEST_GPU_CACHE = 1024
_UNCAPTURED = -1


@dataclass
class Buffers:
    """Keys and values that never move: [rows, heads, capacity, size] each."""

    values: dict[str, Any]
    capacity: int
    bindings: dict[range, Any] = field(default_factory=dict)
    steps: dict[range, _CapturedStep] = field(default_factory=dict)


class Stage:
    """On the CPU."""

    def __init__(self, session: Any) -> None:
        self.session, self.result = session, session.get_outputs()[0]
        inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
        self.pasts = {each.name: each for each in inputs if each.name.startswith(contract.PAST)}
        self.other_inputs = {each.name for each in inputs} - self.pasts.keys()

    def own(self, inputs: Arrays) -> Arrays:
        return {name: array for name, array in inputs.items() if name in self.other_inputs}

    def _layouts(self, rows: int, capacity: int) -> dict[str, tuple[tuple[int, ...], type]]:
        return {
            name: ((rows, past.shape[1], capacity, past.shape[3]), _CACHE_TYPES[past.type])
            for name, past in self.pasts.items()
        }

    def zeros(self, rows: int, capacity: int) -> dict[str, np.ndarray]:
        return {name: _zeros(*layout) for name, layout in self._layouts(rows, capacity).items()}

    def new_buffers(self, rows: int, capacity: int, owner: object) -> Buffers:
        return Buffers(self.zeros(rows, capacity), capacity)

    def _rows(self, buffer: Any, rows: range) -> tuple[Any, ...]:
        return _location(buffer[rows.start : rows.stop])

    def _new_binding(self, buffers: Buffers, rows: range) -> Any:
        binding = self.session.io_binding()
        for name, buffer in buffers.values.items():
            # One buffer as past and present makes attention append in place.
            location = self._rows(buffer, rows)
            binding.bind_input(name, *location)
            binding.bind_output(name.replace(contract.PAST, contract.PRESENT), *location)
        return binding

    def run(
        self, buffers: Buffers, rows: range, inputs: Arrays, length: int, options: Any = None
    ) -> np.ndarray:
        """The result has that `length`."""
        if rows not in buffers.bindings:
            buffers.bindings[rows] = self._new_binding(buffers, rows)
        binding = buffers.bindings[rows]
        result = np.empty((len(rows), length, self.result.shape[-1]), np.float32)
        for name, array in self.own(inputs).items():
            binding.bind_input(name, *_location(array))
        binding.bind_output(self.result.name, *_location(result))
        self.session.run_with_iobinding(binding, options)
        return result


@dataclass(frozen=True)
class _CapturedStep:
    binding: Any
    options: Any
    inputs: dict[str, Any]  # on the GPU, as is the result
    result: Any


class GpuStage(Stage):
    """Steps of decoding replay as CUDA graphs.

    A graph holds its buffers' addresses, so they are kept for the next cache of that size.
    """

    def __init__(self, session: Any, gpu: int) -> None:
        super().__init__(session)
        self._gpu, self._graph_ids, self._running = gpu, count(1), Lock()
        self._spare: dict[tuple[int, int], list[Buffers]] = defaultdict(list)
        self._one = np.ones(1, np.int64)  # a step's logits_to_keep, which stays on the host

    def _empty(self, shape: tuple[int, ...], dtype: type) -> Any:
        return onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, dtype, "cuda", self._gpu)

    def new_buffers(self, rows: int, capacity: int, owner: object) -> Buffers:
        """They serve until `owner` goes."""
        capacity = max(_SMALLEST_GPU_CACHE, 1 << (capacity - 1).bit_length())
        with self._running:
            spare, layouts = self._spare[rows, capacity], self._layouts(rows, capacity).items()
            if not spare:
                spare.append(Buffers({k: self._empty(*layout) for k, layout in layouts}, capacity))
            buffers = spare.pop()
        weakref.finalize(owner, spare.append, buffers)
        return buffers

    def _rows(self, buffer: Any, rows: range) -> tuple[Any, ...]:
        total, *each = buffer.shape()
        start = buffer.data_ptr() + rows.start * buffer.tensor_size_in_bytes() // total
        return "cuda", self._gpu, _CACHE_TYPES[buffer.data_type()], (len(rows), *each), start

    def _new_step(self, buffers: Buffers, rows: range, inputs: Arrays) -> _CapturedStep:
        binding = self._new_binding(buffers, rows)
        placed = {name: self._empty(each.shape, each.dtype.type) for name, each in inputs.items()}
        result = self._empty((len(rows), 1, self.result.shape[-1]), np.float32)
        for name, value in placed.items():
            binding.bind_ortvalue_input(name, value)
        for name, array in self.own({contract.LOGITS_TO_KEEP: self._one}).items():
            binding.bind_input(name, *_location(array))
        binding.bind_ortvalue_output(self.result.name, result)
        return _CapturedStep(binding, graph_options(next(self._graph_ids)), placed, result)

    def run(
        self, buffers: Buffers, rows: range, inputs: Arrays, length: int, options: Any = None
    ) -> np.ndarray:
        with self._running:
            if inputs[contract.POSITION_IDS].shape[1] > 1:
                return super().run(buffers, rows, inputs, length, graph_options())
            changing = {k: v for k, v in self.own(inputs).items() if k != contract.LOGITS_TO_KEEP}
            mask = changing[contract.ATTENTION_MASK]
            padding = (0, 0), (0, buffers.capacity - mask.shape[1])
            changing[contract.ATTENTION_MASK] = np.pad(mask, padding)
            if rows not in buffers.steps:
                buffers.steps[rows] = self._new_step(buffers, rows, changing)
            step = buffers.steps[rows]
            for name, value in step.inputs.items():
                value.update_inplace(changing[name])
            # A copy from pageable memory can return before it lands, and is on another stream.
            step.binding.synchronize_inputs()
            self.session.run_with_iobinding(step.binding, step.options)
            result: np.ndarray = step.result.numpy()
            return result


def graph_options(number: int = _UNCAPTURED) -> Any:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(number))
    return options


def _zeros(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Its pages take no memory until they are written. numpy's huge ones would soon all be."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE))


def _location(array: np.ndarray) -> tuple[str, int, type, tuple[int, ...], int]:
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data
