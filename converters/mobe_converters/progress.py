"""How long jobs tell their caller where they are."""


class Progress:
    """Ignores every event. Subclass it to show them."""

    def start(self, stage: str, total: int, done: int = 0) -> None:
        """A stage of `total` steps begins; `done` of them are left from an earlier run."""

    def advance(self, steps: int = 1) -> None:
        """Steps of the current stage have finished."""

    def note(self, message: str) -> None:
        """A line that is worth keeping, such as a layer's error."""


SILENT = Progress()
