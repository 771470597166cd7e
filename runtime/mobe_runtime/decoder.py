"""The ONNX Runtime session: tokens and a cache in, logits out."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from mobe_runtime import contract
from mobe_runtime.errors import MobeError
from mobe_runtime.library import library_path

PREFILL_CHUNK = 512  # bounds attention's scratch memory on long prompts
_ONLY_FATAL = 4  # errors reach the caller as exceptions, and need no log line too
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_SOURCE_LOCATION = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+ (?:.*?\)|\w+) "
)


@contextmanager
def reporting(doing: str, path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class
        cause = " ".join(_SOURCE_LOCATION.sub("", str(error)).split())
        raise MobeError(f"Cannot {doing} {path}: {cause}") from error


def open_session(path: Path, threads: int | None = None, graph: bytes | None = None) -> Any:
    """`graph` stands in for the file's own, over the same weights."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL
    options.intra_op_num_threads = threads or 0
    options.register_custom_ops_library(library_path())
    with reporting("load", path):
        if graph:
            options.add_session_config_entry(_WEIGHTS_FOLDER, str(path.parent.absolute()))
        return onnxruntime.InferenceSession(graph or path, options, ["CPUExecutionProvider"])


class Cache:
    """Keys and values in buffers that never move, with a length for each row."""

    def __init__(self, shapes: dict[str, tuple[int, int]], rows: int, capacity: int) -> None:
        self.capacity = capacity
        self.lengths = np.zeros(rows, np.int64)  # lower one to rewind its row; 0 frees it
        # Zeroed pages take no memory until they are written.
        self.buffers = {
            name: np.zeros((rows, heads, capacity, size), np.float32)
            for name, (heads, size) in shapes.items()
        }
        self.bindings: dict[range, Any] = {}


class Decoder:
    def __init__(self, path: Path, threads: int | None = None, graph: bytes | None = None) -> None:
        if not path.is_file():
            raise MobeError(f"The model {path} is missing, or is not a file.")
        if threads is not None and threads < 1:
            raise MobeError(f"--threads must be at least 1, not {threads}.")
        self.path = path
        self._session = open_session(path, threads, graph)
        properties = self._session.get_modelmeta().custom_metadata_map
        self.metadata = contract.Metadata.from_properties(properties, path)
        self.vocabulary: int = self._session.get_outputs()[0].shape[-1]
        optional = self._session.get_overridable_initializers()
        self._wants_plan = any(value.name == contract.PLANNED_LENGTH for value in optional)
        self._cache_shapes = {
            value.name.removeprefix(contract.PAST): (value.shape[1], value.shape[3])
            for value in self._session.get_inputs()
            if value.name.startswith(contract.PAST)
        }

    def new_cache(self, rows: int, capacity: int) -> Cache:
        try:
            return Cache(self._cache_shapes, rows, capacity)
        except MemoryError as error:
            raise MobeError(
                f"A cache of {rows * capacity:,} tokens does not fit in memory."
            ) from error

    def prefill(self, cache: Cache, tokens: Sequence[int], row: int = 0) -> np.ndarray:
        """Appends tokens to one row. Gives the logits after the last, [vocabulary]."""
        for start in range(0, len(tokens), PREFILL_CHUNK):
            chunk = np.array([tokens[start : start + PREFILL_CHUNK]], np.int64)
            logits: np.ndarray = self.forward(cache, chunk, first_row=row, keep=1)[0, 0]
        return logits

    def step(self, cache: Cache, tokens: Sequence[int]) -> np.ndarray:
        """Appends one token to each row. Gives [rows, vocabulary]."""
        return self.forward(cache, np.array(tokens, np.int64)[:, None])[:, 0]

    def forward(
        self, cache: Cache, tokens: np.ndarray, first_row: int = 0, keep: int | None = None
    ) -> np.ndarray:
        """Appends [rows, length] tokens. Gives the logits of the last `keep` positions, or all."""
        count, length = tokens.shape
        lengths = cache.lengths[first_row : first_row + count]
        if lengths.max() + length > cache.capacity:
            raise MobeError(f"The cache is full: it holds {cache.capacity:,} tokens a row.")
        logits = np.empty((count, min(keep or length, length), self.vocabulary), np.float32)
        inputs = _inputs(tokens, lengths, logits.shape[1])
        if self._wants_plan:  # so that all of a cache's keys are turned alike
            inputs[contract.PLANNED_LENGTH] = np.array([cache.capacity], np.int64)
        with reporting("run", self.path):
            binding = self._binding(cache, range(first_row, first_row + count))
            for name, array in inputs.items():
                binding.bind_input(name, *_location(array))
            binding.bind_output(contract.LOGITS, *_location(logits))
            self._session.run_with_iobinding(binding)
        lengths += length
        return logits

    def inspect(self, tokens: np.ndarray, outputs: Sequence[str]) -> list[np.ndarray]:
        """For [rows, length] tokens with no past: all the logits, and then these outputs."""
        inputs = first_inputs(tokens)
        for name, empty in self.new_cache(len(tokens), capacity=0).buffers.items():
            inputs[contract.PAST + name] = empty
        with reporting("run", self.path):
            return list(self._session.run([contract.LOGITS, *outputs], inputs))

    def _binding(self, cache: Cache, rows: range) -> Any:
        if rows not in cache.bindings:
            binding = cache.bindings[rows] = self._session.io_binding()
            for name, buffer in cache.buffers.items():
                # One buffer as past and present makes attention append in place.
                location = _location(buffer[rows.start : rows.stop])
                binding.bind_input(contract.PAST + name, *location)
                binding.bind_output(contract.PRESENT + name, *location)
        return cache.bindings[rows]


def _inputs(tokens: np.ndarray, lengths: np.ndarray, keep: int) -> dict[str, np.ndarray]:
    """All but the cache. `lengths` are those of the rows' pasts."""
    ends = lengths[:, None] + tokens.shape[1]
    return {
        contract.INPUT_IDS: np.ascontiguousarray(tokens, np.int64),
        contract.ATTENTION_MASK: (np.arange(ends.max()) < ends).astype(np.int64),
        contract.POSITION_IDS: lengths[:, None] + np.arange(tokens.shape[1]),
        contract.LOGITS_TO_KEEP: np.array([keep], np.int64),
    }


def first_inputs(tokens: np.ndarray) -> dict[str, np.ndarray]:
    """The same, for rows with no past, and all their logits."""
    return _inputs(tokens, np.zeros(len(tokens), np.int64), tokens.shape[1])


def _location(array: np.ndarray) -> tuple[str, int, type, tuple[int, ...], int]:
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data
