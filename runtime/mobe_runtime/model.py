"""The calls that programs make: one answer or a batch, whole or as a stream."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mobe_runtime.batching import Batch
from mobe_runtime.decoder import Decoder
from mobe_runtime.errors import MobeError
from mobe_runtime.generation import Generation, GenerationOptions, Logprob, Piece
from mobe_runtime.text import Message, TextCodec

Prompt = str | Sequence[Message]

_MOST_ROWS = 16  # of a longer list of prompts, the rest wait for a row


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]  # the new ones, with any that ended it
    finish_reason: str | None  # "stop" or "length"
    logprobs: list[Logprob]  # if they were asked for
    prompt_tokens: int

    @classmethod
    def of(cls, generation: Generation, pieces: Sequence[Piece]) -> Completion:
        return cls(
            "".join(piece.text for piece in pieces),
            generation.tokens[generation.prompt_length :],
            pieces[-1].finish_reason,
            [piece.logprob for piece in pieces if piece.logprob],
            generation.prompt_length,
        )


class Model:
    """`options` are the fields of `GenerationOptions`. Threads may share one model.

    It keeps its last cache, so that the next turn of a chat reads only what is new.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.codec = TextCodec(decoder.metadata)
        self._spare: deque[Batch] = deque(maxlen=1)

    def generate(self, prompt: str, **options: Any) -> str:
        """The answer to `prompt`, as a user's message where the model has a chat template."""
        return "".join(self.stream(prompt, **options))

    def chat(self, messages: Sequence[Message], **options: Any) -> str:
        """The assistant's reply to messages that each have a `role` and a `content`."""
        return "".join(self.stream(messages, **options))

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """The text as it is made, in pieces that never split a character."""
        generation = self.start(prompt, GenerationOptions(**options))
        return (piece.text for _, piece in self._pieces([generation]) if piece.text)

    def complete(self, prompts: Sequence[Prompt], **options: Any) -> list[Completion]:
        """Answers them together, which is faster than one at a time."""
        if isinstance(prompts, str):
            raise MobeError("complete takes a list of prompts.")
        settings = GenerationOptions(**options)
        pieces: dict[Generation, list[Piece]] = {self.start(each, settings): [] for each in prompts}
        for generation, piece in self._pieces([*pieces]) if pieces else ():
            pieces[generation].append(piece)
        return [Completion.of(*each) for each in pieces.items()]

    def start(
        self, prompt: Prompt, options: GenerationOptions, context: int | None = None
    ) -> Generation:
        """For a `Batch`, whose capacity may be a shorter `context` than the model's."""
        metadata = self.decoder.metadata
        if not isinstance(prompt, str):
            tokens = self.codec.encode_chat(prompt)
        elif options.raw or not self.codec.has_chat_template:
            tokens = self.codec.encode(prompt)
        else:
            tokens = self.codec.encode_chat([{"role": "user", "content": prompt}])
        return Generation(tokens, options, metadata, self.codec, context or metadata.context_length)

    def _batch(self, rows: int, longest: int) -> Batch:
        # A power of two, so that a growing chat is seldom read again.
        capacity = min(1 << (longest - 1).bit_length(), self.decoder.metadata.context_length)
        with suppress(IndexError):
            cache = (spare := self._spare.pop()).cache
            serves = cache.capacity > capacity and not self.decoder.plans_length
            if len(cache.lengths) == rows and (serves or cache.capacity == capacity):
                return spare
        return Batch(self.decoder, rows, capacity)

    def _pieces(self, generations: Sequence[Generation]) -> Iterator[tuple[Generation, Piece]]:
        waiting = deque(generations)
        batch = self._batch(min(len(waiting), _MOST_ROWS), max(each.longest for each in waiting))
        while waiting or batch.running:
            while waiting and batch.has_room:
                batch.add(waiting.popleft())
            yield from batch.step()
        self._spare.append(batch)


def load(path: str | os.PathLike[str], threads: int | None = None, device: str = "cpu") -> Model:
    """Opens an ONNX file that mobe-export wrote. By default it runs on every physical core.

    `device` is cpu or cuda, or a list with one for each stage, such as "cuda:2,cuda:3".
    """
    return Model(Decoder(Path(path).expanduser(), threads, device=device))
