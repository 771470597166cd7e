"""A model's stages as one: tokens and a cache in, logits out."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mobe_runtime import contract
from mobe_runtime.errors import MobeError
from mobe_runtime.sessions import chosen_gpu, open_session, reporting
from mobe_runtime.stages import GpuStage, Stage, graph_options

PREFILL_CHUNK = 512  # bounds the scratch memory on long prompts


class Cache:
    """Keys and values in buffers that never move, with a length for each row."""

    def __init__(self, stages: Sequence[Stage], rows: int, capacity: int) -> None:
        self.capacity = capacity
        self.lengths = np.zeros(rows, np.int64)  # lower one to rewind its row; 0 frees it
        self.buffers = [stage.new_buffers(rows, capacity, self) for stage in stages]


class Decoder:
    def __init__(
        self,
        path: Path,
        threads: int | None = None,
        graph: bytes | None = None,
        device: str = "cpu",
    ) -> None:
        if not path.is_file():
            raise MobeError(f"The model {path} is missing, or is not a file.")
        if threads is not None and threads < 1:
            raise MobeError(f"--threads must be at least 1, not {threads}.")

        def opened(number: int, graph: bytes | None) -> Stage:
            session = open_session(path, threads, graph, gpu := chosen_gpu(device, number))
            return Stage(session) if gpu is None else GpuStage(session, gpu)

        self.path, first = path, opened(0, graph)
        properties = first.session.get_modelmeta().custom_metadata_map
        self.metadata = contract.Metadata.from_properties(properties, path)
        later = contract.later_stages(properties, path)
        if "cuda" in device and any(past.type == "tensor(float)" for past in first.pasts.values()):
            raise MobeError(f"{path} has an fp32 cache. Export it again with --target cuda.")
        if device.count(",") not in (0, len(later)):
            raise MobeError(f"--device must name one device, or {1 + len(later)}: one a stage.")
        self._stages = [first, *(opened(*each) for each in enumerate(later, 1))]
        self.plans_length = contract.PLANNED_LENGTH in first.other_inputs
        self.properties: dict[str, str] = properties
        self.vocabulary: int = self._stages[-1].result.shape[-1]

    def new_cache(self, rows: int, capacity: int) -> Cache:
        try:
            return Cache(self._stages, rows, capacity)
        except (OSError, OverflowError, RuntimeError) as error:  # the last is a GPU's
            raise MobeError(
                f"A cache of {rows * capacity:,} tokens does not fit in memory."
            ) from error

    def prefill(self, cache: Cache, tokens: Sequence[int], row: int = 0) -> np.ndarray:
        """Appends tokens to one row. Gives the logits after the last, [vocabulary]."""
        for start in range(0, len(tokens), PREFILL_CHUNK):
            chunk = np.array([tokens[start : start + PREFILL_CHUNK]], np.int64)
            logits: np.ndarray = self.forward(cache, chunk, first_row=row, keep=1)[0, 0]
        return logits

    def step(self, cache: Cache, tokens: Sequence[int], first_row: int = 0) -> np.ndarray:
        """Appends one token to each row. Gives [rows, vocabulary]."""
        return self.forward(cache, np.array(tokens, np.int64)[:, None], first_row)[:, 0]

    def forward(
        self, cache: Cache, tokens: np.ndarray, first_row: int = 0, keep: int | None = None
    ) -> np.ndarray:
        """Appends [rows, length] tokens. Gives the logits of the last `keep` positions, or all."""
        count, length = tokens.shape
        lengths = cache.lengths[first_row : first_row + count]
        if lengths.max() + length > cache.capacity:
            raise MobeError(f"The cache is full: it holds {cache.capacity:,} tokens a row.")
        kept, rows = min(keep or length, length), range(first_row, first_row + count)
        inputs = _inputs(tokens, lengths, kept)
        # So that all of a cache's keys are turned alike.
        inputs[contract.PLANNED_LENGTH] = np.array([cache.capacity], np.int64)
        with reporting("run", self.path):
            for stage, buffers in zip(self._stages, cache.buffers, strict=True):
                size = kept if stage is self._stages[-1] else length
                inputs[stage.result.name] = stage.run(buffers, rows, inputs, size)
        lengths += length
        return inputs[contract.LOGITS]

    def inspect(self, tokens: np.ndarray, outputs: Sequence[str]) -> list[np.ndarray]:
        """For [rows, length] tokens with no past: all the logits, and then these outputs.

        Every stage must have them.
        """
        inputs = first_inputs(tokens)
        with reporting("run", self.path):
            for stage in self._stages:
                feed = stage.zeros(len(tokens), capacity=0) | dict(stage.own(inputs))
                results = stage.session.run([stage.result.name, *outputs], feed, graph_options())
                inputs[stage.result.name] = results[0]
        return list(results)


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
