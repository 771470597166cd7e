"""An analysis as rows of text, for the terminal and the page."""

from collections.abc import Sequence
from typing import NamedTuple

from mobe_converters.geometry import PROJECTIONS
from mobe_converters.reports import Analysis, Prediction


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.{0 if size >= 10**8 else 1 if size >= 10**7 else 2}f}"


def kl_text(kl: float) -> str:
    return f"{kl:.{3 if kl >= 0.01 else 4}f}"


def _likeness(analysis: Analysis, row: int) -> str:
    """The most, over the other layers and the projections."""
    rows = (matrix[row] for matrix in analysis.likeness.values())
    others = [value for values in rows for i, value in enumerate(values) if i != row]
    return f"{max(others, default=0):.0%}"


def layer_table(analysis: Analysis) -> Table:
    redundancies = (f"redundancy, {name}" if name == "gate" else name for name in PROJECTIONS)
    rows = [
        (
            str(layer.layer),
            *(f"{layer.redundancy[name]:.1%}" for name in PROJECTIONS),
            _likeness(analysis, row),
            f"{layer.evenness:.0%}",
            f"{layer.busiest:.1f}x",
            kl_text(layer.dependence),
        )
        for row, layer in enumerate(analysis.layers)
    ]
    return Table(("layer", *redundancies, "likeness", "evenness", "busiest", "dependence"), rows)


def prediction_table(predictions: Sequence[Prediction]) -> Table:
    rows = [
        (
            each.options,
            f"{each.reduction:.0%}",
            megabytes(each.bytes),
            megabytes(each.bytes_per_token),
            kl_text(each.kl),
        )
        for each in predictions
    ]
    return Table(("options", "removed", "size, MB", "MB a token", "predicted KL"), rows)
