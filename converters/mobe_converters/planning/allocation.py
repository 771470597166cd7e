"""Spends a number of bytes where they remove the most loss."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mobe_converters.factoring.factors import FactorShape
from mobe_converters.quantising.experts import Widths


@dataclass(frozen=True)
class Choice:
    """One way to store a matrix."""

    shape: FactorShape | None
    widths: Widths
    bytes: int
    kl: float  # that it should add
    risk: float = 1.0  # how many times that it counts, for harm that no prediction sees

    @property
    def loss(self) -> float:
        return self.kl * self.risk


def allocate(choices: Mapping[str, Sequence[Choice]], budget: int) -> dict[str, Choice]:
    """Starts from the smallest choices, and takes the best bargain that fits until none does."""
    chosen = {
        name: min(ways, key=lambda way: (way.bytes, way.loss)) for name, ways in choices.items()
    }
    left = budget - sum(choice.bytes for choice in chosen.values())
    offers: list[tuple[float, str, int]] = []

    def offer(name: str) -> None:
        now = chosen[name]
        better = [
            ((way.loss - now.loss) / max(1, way.bytes - now.bytes), name, position)
            for position, way in enumerate(choices[name])
            if way.loss < now.loss and way.bytes - now.bytes <= left
        ]
        if better:
            heapq.heappush(offers, min(better))

    for name in choices:
        offer(name)
    while offers:
        _, name, position = heapq.heappop(offers)
        extra = choices[name][position].bytes - chosen[name].bytes
        if extra <= left:
            chosen[name], left = choices[name][position], left - extra
        offer(name)
    return chosen
