"""An analysis, and a conversion's results, as one HTML page that loads nothing else."""

import base64
import io
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.sources import source_record
from mobe_converters.files import writing
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.planning.planner import Plan
from mobe_converters.reports import Analysis, Report, Tuning
from mobe_export.tables import Table, layer_table, megabytes, prediction_table
from mobe_export.terminal import output_rows

_LEAST_PLOTTED_KL = 1e-4  # a logarithmic axis has no room for 0


def _plot(draw: Callable[[Axes], None], x: str, y: str, size: tuple[float, float]) -> str:
    figure = Figure(size, layout="constrained")
    axes = figure.subplots()
    draw(axes)
    axes.set(xlabel=x, ylabel=y)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False)
    return _embedded(figure)


def _embedded(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _size_plot(analysis: Analysis, report: Report | None) -> str:
    def draw(axes: Axes) -> None:
        lines = defaultdict(list, {"--max-size": analysis.best_by_size})
        for each in analysis.options:
            if each.precision != "bf16":
                lines[f"{each.precision}, by --reduction"].append(each)
        for label, points in lines.items():
            sizes = [each.bytes / 1e6 for each in points]
            axes.plot(
                sizes, [max(each.kl, _LEAST_PLOTTED_KL) for each in points], "o-", label=label
            )
        if report and report.quality:
            point = report.output_bytes / 1e6, report.quality.kl
            axes.plot(*point, "k*", markersize=14, label="this file, measured")
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")

    return _plot(draw, "size, MB", "predicted KL, nats a token", (9, 4.2))


def _layer_plots(analysis: Analysis) -> dict[str, str]:
    layers = analysis.layers
    numbers = [layer.layer for layer in layers]

    def redundancy(axes: Axes) -> None:
        for name in PROJECTIONS:
            axes.plot(numbers, [layer.redundancy[name] for layer in layers], ".-", label=name)
        axes.axhline(analysis.unrelated_redundancy, color="grey", ls="--", label="nothing shared")
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))

    def evenness(axes: Axes) -> None:
        axes.bar(numbers, [layer.evenness for layer in layers])
        axes.set_ylim(0, 1)
        axes.yaxis.set_major_formatter(PercentFormatter(1))

    def dependence(axes: Axes) -> None:
        axes.bar(numbers, [layer.dependence for layer in layers])

    def by_layer(draw: Callable[[Axes], None]) -> str:
        def with_whole_ticks(axes: Axes) -> None:
            draw(axes)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))

        return _plot(with_whole_ticks, "layer", draw.__name__, (9, 2.6))

    return {draw.__name__: by_layer(draw) for draw in (redundancy, evenness, dependence)}


def _likeness_plot(analysis: Analysis) -> str:
    figure = Figure((9, 3.1), layout="constrained")
    numbers = [layer.layer for layer in analysis.layers]
    panels = figure.subplots(ncols=len(PROJECTIONS), sharey=True)
    for axes, (name, likeness) in zip(panels, analysis.likeness.items(), strict=True):
        mesh = axes.pcolormesh(numbers, numbers, likeness, vmin=0, vmax=1, rasterized=True)
        axes.set(title=name, xlabel="layer", aspect="equal")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True))
    panels[0].set_ylabel("layer")
    figure.colorbar(mesh, ax=panels, format=PercentFormatter(1), label="likeness")
    return _embedded(figure)


def _tuning_plot(tuning: Tuning) -> str:
    def draw(axes: Axes) -> None:
        axes.plot(*zip(*((point.tokens, point.kl) for point in tuning.curve), strict=True), "o-")
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_formatter("{x:,.0f}")

    return _plot(draw, "training tokens", "validation KL", (9, 2.6))


def _storage_table(plan: Plan) -> Table:
    rows = []
    for name, choice in plan.choices.items():
        shape, widths = choice.shape, choice.widths
        form, bits = "whole", str(widths.own)
        if shape:
            form = f"rank {shape.rank}, {shape.pool_blocks * shape.block:,} shared rows"
            form += ", mixed" if shape.activation else ""
            form += f", for {shape.sharers} layers" if shape.shared_by else ""
            bits += f", pool {plan.pool_bits(name)}"
        rows.append((name.removeprefix("model."), form, bits, megabytes(choice.bytes)))
    return Table(("matrix", "form", "bits", "MB"), rows)


def write_page(
    path: Path,
    source: Checkpoint,
    analysis: Analysis,
    report: Report | None = None,
    plan: Plan | None = None,
) -> None:
    environment = Environment(
        loader=PackageLoader("mobe_export", "."), autoescape=True, undefined=StrictUndefined
    )
    text = environment.get_template("page.html").render(
        name=source_record(source.folder)["name"],
        analysis=analysis,
        source_size=megabytes(analysis.source_bytes),
        # Pages get shared; paths should not.
        measured=report and output_rows(report) | {"Wrote": Path(report.output).name},
        storage=plan and _storage_table(plan),
        size_plot=_size_plot(analysis, report),
        plots=_layer_plots(analysis) | {"likeness": _likeness_plot(analysis)},
        tuning_plot=report and report.tuning and _tuning_plot(report.tuning),
        layers=layer_table(analysis),
        options=prediction_table(analysis.options),
        best=prediction_table(analysis.best_by_size),
    )
    with writing(path):
        path.write_text(text, encoding="utf-8")
