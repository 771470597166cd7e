"""Generation in three layers: tokens, a stream of text on them, and one call on that."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from mobe_runtime.decoder import Decoder
from mobe_runtime.errors import MobeError
from mobe_runtime.sampling import Sampling
from mobe_runtime.text import Message, TextCodec


@dataclass(frozen=True)
class GenerationOptions:
    """Sampling options left as None take the model's own defaults."""

    max_new_tokens: int = 1024
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    raw: bool = False  # continue the text as it is, without the chat template

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise MobeError(f"--max-new-tokens must be at least 1, not {self.max_new_tokens}.")
        if self.seed is not None and self.seed < 0:
            raise MobeError(f"--seed must be 0 or more, not {self.seed}.")

    def sampling(self, defaults: dict[str, Any]) -> Sampling:
        values = {field.name: getattr(self, field.name) for field in fields(Sampling)}
        given = {name: value for name, value in values.items() if value is not None}
        if given and not defaults["temperature"]:
            defaults = {"temperature": 1.0}  # whoever asks for top-p means to sample
        return Sampling(**defaults | given)


class Model:
    """`options` are the fields of `GenerationOptions`. Threads may share one model."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.codec = TextCodec(decoder.metadata)

    def generate(self, prompt: str, **options: Any) -> str:
        """The answer to `prompt`, as a user's message where the model has a chat template."""
        return "".join(self.stream(prompt, **options))

    def chat(self, messages: Sequence[Message], **options: Any) -> str:
        """The assistant's reply to messages that each have a `role` and a `content`."""
        return "".join(self.stream(messages, **options))

    def stream(self, prompt: str | Sequence[Message], **options: Any) -> Iterator[str]:
        """The text as it is made, in pieces that never split a character."""
        settings = GenerationOptions(**options)
        if not isinstance(prompt, str):
            tokens = self.codec.encode_chat(prompt)
        elif settings.raw or not self.codec.has_chat_template:
            tokens = self.codec.encode(prompt)
        else:
            tokens = self.codec.encode_chat([{"role": "user", "content": prompt}])
        return self.codec.decode(self.continue_tokens(tokens, settings), after=tokens)

    def continue_tokens(self, prompt: Sequence[int], options: GenerationOptions) -> Iterator[int]:
        """New tokens until a stop token, `max_new_tokens` or the end of the context."""
        metadata = self.decoder.metadata
        if not prompt:
            raise MobeError("The prompt is empty.")
        if len(prompt) >= metadata.context_length:
            raise MobeError(
                f"The prompt has {len(prompt):,} tokens, which leaves no room in the model's "
                f"context of {metadata.context_length:,}."
            )
        count = min(options.max_new_tokens, metadata.context_length - len(prompt))
        return self._tokens(prompt, count, options.sampling(metadata.sampling), options.seed)

    def _tokens(
        self, prompt: Sequence[int], count: int, sampling: Sampling, seed: int | None
    ) -> Iterator[int]:
        generator = np.random.default_rng(seed)
        cache = self.decoder.new_cache(rows=1, capacity=len(prompt) + count)
        for _ in range(count):
            token = sampling.choose(self.decoder.prefill(cache, prompt), generator)
            if token in self.decoder.metadata.stop_tokens:
                return
            yield token
            prompt = [token]


def load(path: str | os.PathLike[str], threads: int | None = None, device: str = "cpu") -> Model:
    """Opens an ONNX file that mobe-export wrote. By default it runs on every physical core.

    `device` is cpu or cuda, or a list with one for each stage, such as "cuda:2,cuda:3".
    """
    return Model(Decoder(Path(path).expanduser(), threads, device=device))
