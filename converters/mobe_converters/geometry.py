"""The sizes of a model's routed experts."""

from dataclasses import dataclass

PROJECTIONS = ("gate", "up", "down")


@dataclass(frozen=True)
class Geometry:
    experts: int
    top_k: int
    hidden: int
    width: int

    @property
    def pool_along_hidden(self) -> bool:
        """A pool's rows run along the longer axis of the matrices."""
        return self.hidden >= self.width

    @property
    def short(self) -> int:
        return min(self.hidden, self.width)

    @property
    def long(self) -> int:
        return max(self.hidden, self.width)

    @property
    def parameters(self) -> int:
        """Of one projection, over all of a layer's experts."""
        return self.experts * self.hidden * self.width

    def shape(self, projection: str) -> tuple[int, int, int]:
        """[experts, out, in]"""
        if projection == "down":
            return self.experts, self.hidden, self.width
        return self.experts, self.width, self.hidden

    def pool_first(self, projection: str) -> bool:
        """Whether the input meets the pool before the expert's own matrix."""
        return self.pool_along_hidden != (projection == "down")
