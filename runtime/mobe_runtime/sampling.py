"""Choosing the next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mobe_runtime.errors import MobeError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0  # a share of the likeliest token's probability
    repetition_penalty: float = 1.0  # divides the logits of tokens in the prompt or the answer
    presence_penalty: float = 0.0  # comes off those of tokens in the answer
    frequency_penalty: float = 0.0  # the same, for each time

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise MobeError(f"--temperature must be 0 or more, not {self.temperature}.")
        if self.top_k < 0:
            raise MobeError(f"--top-k must be 0 or more, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise MobeError(f"--top-p must be above 0 and at most 1, not {self.top_p}.")
        if not 0 <= self.min_p <= 1:
            raise MobeError(f"--min-p must be from 0 to 1, not {self.min_p}.")
        if not 0.01 <= self.repetition_penalty <= 100:
            raise MobeError("--repetition-penalty must be from 0.01 to 100.")
        if not (abs(self.presence_penalty) <= 2 and abs(self.frequency_penalty) <= 2):
            raise MobeError("presence_penalty and frequency_penalty must be from -2 to 2.")

    def penalised(self, logits: np.ndarray, tokens: Sequence[int], prompt: int) -> np.ndarray:
        """`prompt` is how many of the tokens are the prompt's."""
        if (penalty := self.repetition_penalty) != 1:
            logits, seen = logits.copy(), np.unique(tokens)
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        if self.presence_penalty or self.frequency_penalty:
            counts = np.bincount(np.array(tokens[prompt:], np.int64), minlength=len(logits))
            logits = logits - self.frequency_penalty * counts - self.presence_penalty * (counts > 0)
        return logits

    def choose(self, logits: np.ndarray, generator: np.random.Generator) -> int:
        best = int(logits.argmax())  # a NaN counts as the largest
        if not math.isfinite(logits[best]):
            raise MobeError("The model gave NaN or infinite logits, so its weights are damaged.")
        if self.temperature == 0:
            return best
        if 0 < self.top_k < len(logits):
            candidates = np.argpartition(logits, -self.top_k)[-self.top_k :]
        else:
            candidates = np.arange(len(logits))
        weights = np.exp((logits[candidates] - logits[best]).astype(np.float64) / self.temperature)
        weights /= weights.sum()
        if self.top_p < 1:
            # Tokens below this hold less than 1 - top_p together, so they need no sorting.
            likely = np.flatnonzero(weights >= (1 - self.top_p) / len(weights))
            order = likely[np.argsort(-weights[likely], kind="stable")]
            kept = order[: np.searchsorted(weights[order].cumsum(), self.top_p) + 1]
            candidates, weights = candidates[kept], weights[kept] / weights[kept].sum()
        if self.min_p:
            weights[weights < self.min_p * weights.max()] = 0
        totals = weights.cumsum()
        return int(candidates[np.searchsorted(totals / totals[-1], generator.random(), "right")])
