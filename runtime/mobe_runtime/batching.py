"""Generations that share the steps of one cache, and come and go between them."""

from collections.abc import Iterator
from itertools import takewhile
from operator import eq

from mobe_runtime import decoder as decoding
from mobe_runtime.generation import Generation, Piece


class Batch:
    """A row keeps its tokens when it ends, so that a prompt which starts with them skips them."""

    def __init__(self, decoder: decoding.Decoder, rows: int, capacity: int) -> None:
        self._decoder, self.cache = decoder, decoder.new_cache(rows, capacity)
        self._texts: list[list[int]] = [[] for _ in range(rows)]
        self.running: dict[Generation, int] = {}  # with their rows, in order of arrival

    @property
    def has_room(self) -> bool:
        return len(self.running) < len(self._texts)

    def add(self, generation: Generation) -> None:
        # The last token must run, for its logits.
        prompt, lengths = generation.tokens[:-1], self.cache.lengths
        known = {
            row: sum(takewhile(bool, map(eq, text[: lengths[row]], prompt, strict=False)))
            for row, text in enumerate(self._texts)
            if row not in self.running.values()
        }
        row = self.running[generation] = max(known, key=known.__getitem__)
        self._texts[row], lengths[row] = generation.tokens, known[row]

    def remove(self, generation: Generation) -> None:
        self.running.pop(generation, None)

    def _unread(self, row: int) -> list[int]:
        return self._texts[row][self.cache.lengths[row] :]

    def step(self) -> Iterator[tuple[Generation, Piece]]:
        """A chunk of one prompt, so that a long one stalls nobody; then a token for the others."""
        for generation, row in self.running.items():
            if len(unread := self._unread(row)) > 1:
                logits = self._decoder.prefill(self.cache, unread[: decoding.PREFILL_CHUNK], row)
                if not self._unread(row):
                    yield self._taken(generation, generation.take(logits))
                break
        ready = {row: each for each, row in self.running.items() if len(self._unread(row)) == 1}
        if not ready:
            return
        rows = range(min(ready), max(ready) + 1)
        tokens = [ready[row].tokens[-1] if row in ready else 0 for row in rows]
        logits = self._decoder.step(self.cache, tokens, rows.start)
        self.cache.lengths[[row for row in rows if row not in ready]] -= 1  # they only filled a gap
        for row, generation in ready.items():
            yield self._taken(generation, generation.take(logits[row - rows.start]))

    def _taken(self, generation: Generation, piece: Piece) -> tuple[Generation, Piece]:
        if piece.finish_reason:
            self.remove(generation)
        return generation, piece
