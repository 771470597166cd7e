"""One answer in the making: logits in, pieces of text out."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from mobe_runtime.contract import Metadata
from mobe_runtime.errors import MobeError
from mobe_runtime.sampling import Sampling
from mobe_runtime.text import TextCodec

MOST_STOPS, LONGEST_STOP, MOST_LOGPROBS = 16, 256, 20


@dataclass(frozen=True)
class GenerationOptions:
    """Sampling options left as None take the model's own defaults."""

    max_new_tokens: int = 1024
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    raw: bool = False  # continue the text as it is, without the chat template
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: str | Sequence[str] = ()
    logprobs: int | None = None  # how many of the likeliest tokens to give with each

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise MobeError(f"--max-new-tokens must be at least 1, not {self.max_new_tokens}.")
        if self.seed is not None and self.seed < 0:
            raise MobeError(f"--seed must be 0 or more, not {self.seed}.")
        if not 0 <= (self.logprobs or 0) <= MOST_LOGPROBS:
            raise MobeError(f"logprobs must be from 0 to {MOST_LOGPROBS}, not {self.logprobs}.")
        if len(self.stops) > MOST_STOPS or not all(0 < len(s) <= LONGEST_STOP for s in self.stops):
            raise MobeError(
                f"--stop takes at most {MOST_STOPS} strings, of 1 to {LONGEST_STOP} characters."
            )

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def sampling(self, defaults: dict[str, Any]) -> Sampling:
        values = {field.name: getattr(self, field.name) for field in fields(Sampling)}
        given = {name: value for name, value in values.items() if value is not None}
        if given.keys() & {"top_k", "top_p", "min_p"} and not defaults["temperature"]:
            defaults = defaults | {"temperature": 1.0}  # whoever asks for top-p means to sample
        return Sampling(**defaults | given)


class Logprob(NamedTuple):
    """By the model's own distribution, before any temperature or penalty."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


class Piece(NamedTuple):
    """What one token adds. Its text is empty while a character or a stop string is unfinished."""

    text: str
    logprob: Logprob | None = None
    finish_reason: str | None = None  # "stop" or "length", on the last piece


def _logprob(logits: np.ndarray, token: int, count: int) -> Logprob:
    shifted = logits.astype(np.float64) - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    best = sorted(np.argpartition(-logits, count)[:count].tolist(), key=lambda i: -logits[i])
    return Logprob(token, float(logprobs[token]), [(i, float(logprobs[i])) for i in best])


class Generation:
    """Making one refuses a prompt that leaves no room in `context`."""

    def __init__(
        self,
        prompt: Sequence[int],
        options: GenerationOptions,
        metadata: Metadata,
        codec: TextCodec,
        context: int,
    ) -> None:
        if not prompt:
            raise MobeError("The prompt is empty.")
        if len(prompt) >= context:
            raise MobeError(
                f"The prompt has {len(prompt):,} tokens, which leaves no room in the model's "
                f"context of {context:,}."
            )
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.longest = min(len(prompt) + options.max_new_tokens, context)
        self._options, self._sampling = options, options.sampling(metadata.sampling)
        self._generator = np.random.default_rng(options.seed)
        self._stop_tokens, self._decode, self._held = (
            metadata.stop_tokens,
            codec.decoder(prompt),
            "",
        )

    def take(self, logits: np.ndarray) -> Piece:
        """Chooses the next token."""
        penalised = self._sampling.penalised(logits, self.tokens, self.prompt_length)
        token = self._sampling.choose(penalised, self._generator)
        self.tokens.append(token)
        if token in self._stop_tokens:
            return Piece(self._held, None, "stop")
        count, text = self._options.logprobs, self._held + self._decode(token)
        logprob = None if count is None else _logprob(logits, token, count)
        stops = self._options.stops
        if found := [text.index(stop) for stop in stops if stop in text]:
            return Piece(text[: min(found)], logprob, "stop")
        if len(self.tokens) == self.longest:
            return Piece(text, logprob, "length")
        may_begin = (i for i in range(len(text)) for stop in stops if stop.startswith(text[i:]))
        safe = next(may_begin, len(text))
        self._held = text[safe:]
        return Piece(text[:safe], logprob)
