"""Task accuracy, by lm-evaluation-harness. We give it only the likelihoods that it asks for."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch
from lm_eval import evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.tasks import TaskManager

from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.devices import fast_dtype
from mobe_converters.layerwise import LayerwiseModel
from mobe_converters.progress import Progress
from mobe_runtime.contract import Metadata
from mobe_runtime.decoder import Decoder
from mobe_runtime.errors import MobeError
from mobe_runtime.text import TextCodec

_SCORED_KINDS = ("loglikelihood", "multiple_choice")
_BATCH_TOKENS = 32_768  # for each pass over a checkpoint's layers

# For rows of tokens in falling length, each with a count: the logits of its last so many.
Scorer = Callable[[Sequence[tuple[list[int], int]]], Iterator[torch.Tensor]]


def onnx_scorer(decoder: Decoder) -> Scorer:
    def score(rows: Sequence[tuple[list[int], int]]) -> Iterator[torch.Tensor]:
        cache = decoder.new_cache(1, len(rows[0][0]))
        for tokens, count in rows:
            cache.lengths[0] = 0
            yield torch.from_numpy(decoder.forward(cache, np.array([tokens]), keep=count)[0])

    return score


def checkpoint_scorer(checkpoint: Checkpoint, device: torch.device) -> Scorer:
    """A layer at a time. Padding follows a row's tokens, where they cannot see it."""
    dtype = fast_dtype(device) if checkpoint.dtype == torch.bfloat16 else torch.float32
    packs = checkpoint.is_factored and device.type == "cuda" and dtype == torch.bfloat16
    model = LayerwiseModel(checkpoint, device, dtype, packs_experts=packs)

    def score(rows: Sequence[tuple[list[int], int]]) -> Iterator[torch.Tensor]:
        while rows:
            length = len(rows[0][0])
            alike = sum(2 * len(tokens) > length for tokens, _ in rows)
            size = max(1, min(alike, _BATCH_TOKENS // length))
            batch, rows = rows[:size], rows[size:]
            states = model.embed(
                torch.tensor([row + [0] * (length - len(row)) for row, _ in batch])
            )
            for layer in checkpoint.layers:
                states = model.advance(layer, states)
            with model.head():
                for state, (tokens, count) in zip(states, batch, strict=True):
                    yield model.logits(model.place(state[None, : len(tokens)][:, -count:]))[0].cpu()

    return score


class ScoredModel(TemplateLM):  # type: ignore[misc]
    def __init__(self, scorer: Scorer, metadata: Metadata, stage: str, progress: Progress) -> None:
        super().__init__()
        self._scorer, self._metadata, self._codec = scorer, metadata, TextCodec(metadata)
        self._stage, self._progress = stage, progress

    @property
    def eot_token_id(self) -> int:
        return self._metadata.stop_tokens[-1] if self._metadata.stop_tokens else 0

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        return self._codec.encode(string, add_special_tokens is not False)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        limit = self._metadata.context_length
        rows = [
            ((before + answer)[:-1][-limit:], answer[-limit:]) for _, before, answer in requests
        ]
        order = sorted((i for i, row in enumerate(rows) if row[1]), key=lambda i: -len(rows[i][0]))
        results = [(0.0, True)] * len(rows)
        self._progress.start(self._stage, len(order))
        scored = self._scorer([(rows[i][0], len(rows[i][1])) for i in order])
        for position, logits in zip(order, scored, strict=True):
            answer = torch.tensor(rows[position][1])
            likelihood = logits.log_softmax(-1).gather(1, answer[:, None]).sum()
            results[position] = float(likelihood), torch.equal(logits.argmax(-1), answer)
            self._progress.advance()
        return results

    def generate_until(self, requests: Any) -> list[Any]:
        raise NotImplementedError("`Tasks` admits only the tasks that score given answers.")

    def loglikelihood_rolling(self, requests: Any) -> list[Any]:
        return self.generate_until(requests)


class Tasks:
    """Making one finds the tasks and their data, before any model has run."""

    def __init__(self, names: Sequence[str], limit: int | None) -> None:
        if limit is not None and limit < 1:
            raise MobeError(f"--limit must be at least 1, not {limit}.")
        self._limit = limit
        try:
            with redirect_stdout(sys.stderr):
                self._loaded = TaskManager().load(list(names))
        except Exception as error:  # the harness and the data libraries share no type
            cause = " ".join(str(error).split())
            raise MobeError(f"Cannot load --tasks {','.join(names)}: {cause}") from error
        for name, task in self._loaded["tasks"].items():
            if (kind := task.get_config("output_type")) not in _SCORED_KINDS:
                raise MobeError(
                    f"--tasks: {name} is of the type {kind}. Only tasks that score given answers "
                    f"can run: {' and '.join(_SCORED_KINDS)}."
                )

    def run(
        self, scorer: Scorer, metadata: Metadata, stage: str, progress: Progress
    ) -> dict[tuple[str, str], float]:
        """By task and metric."""
        with redirect_stdout(sys.stderr):
            found = evaluate(
                ScoredModel(scorer, metadata, stage, progress),
                self._loaded,
                limit=self._limit,
                bootstrap_iters=0,
                log_samples=False,
            )
        return {
            (task, key.removesuffix(",none")): float(value)
            for task, metrics in found["results"].items()
            for key, value in metrics.items()
            if "," in key and "_stderr" not in key
        }
