"""Choosing the next token."""

import math
from dataclasses import dataclass

import numpy as np

from mobe_runtime.errors import MobeError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise MobeError(f"--temperature must be 0 or more, not {self.temperature}.")
        if self.top_k < 0:
            raise MobeError(f"--top-k must be 0 or more, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise MobeError(f"--top-p must be above 0 and at most 1, not {self.top_p}.")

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
        return int(generator.choice(candidates, p=weights))
