"""Progress on standard error, and reports as text."""

import textwrap
import time
from types import TracebackType

from rich import progress as bars
from rich.console import Console

from mobe_converters.options import size_words
from mobe_converters.progress import Progress
from mobe_converters.reports import (
    Analysis,
    Benchmark,
    Bundle,
    Estimate,
    Evaluation,
    Report,
    aligned,
)
from mobe_export.tables import Table, layer_table, prediction_table

_LOG_SECONDS = 30


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


class TerminalProgress(Progress):
    """A bar on a terminal; in a log, a line now and then."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}"),
            bars.BarColumn(),
            bars.TextColumn("{task.fields[status]}"),
            console=self._console,
            transient=True,
            refresh_per_second=1,
            disable=not self._console.is_terminal,
        )
        self._task = self._bars.add_task("", status="", visible=False)

    def __enter__(self) -> TerminalProgress:
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        if self._bars.live.is_started:
            self._bars.stop()

    def start(self, stage: str, total: int, done: int = 0) -> None:
        self._stage, self._total, self._resumed, self._done = stage, total, done, done
        self._started = self._logged = time.monotonic()
        if done:
            self.note(f"{stage}: resuming at {done / total:.0%}")
        self._bars.start()
        self._bars.update(
            self._task, description=stage, total=total, completed=done, status="", visible=True
        )

    def advance(self, steps: int = 1) -> None:
        self._done += steps
        now = time.monotonic()
        elapsed = now - self._started
        left = elapsed * (self._total - self._done) / (self._done - self._resumed)
        status = f"{self._done / self._total:.0%}, {_clock(left)} left"
        self._bars.update(self._task, completed=self._done, status=status)
        if self._done == self._total:
            self._bars.update(self._task, visible=False)
            self.note(f"{self._stage}: done in {_clock(elapsed)}")
        elif not self._console.is_terminal and now - self._logged >= _LOG_SECONDS:
            self._logged = now
            self.note(f"{self._stage}: {status}")

    def note(self, message: str) -> None:
        self._console.print(message)


Result = Report | Estimate | Evaluation | Analysis | Benchmark | Bundle


def describe(report: Result) -> str:
    if isinstance(report, Estimate):
        return "\n".join([report.describe(), *report.shortfalls])
    if isinstance(report, Bundle):
        runs = "mobe_runtime" + ", or onnxruntime-genai" * report.loads_in_genai
        size = size_words(report.output_bytes)
        return aligned({"Wrote": report.output, "Size": size, "Runs on": runs})
    if isinstance(report, Benchmark):
        return _describe_benchmark(report)
    if isinstance(report, Analysis):
        return _describe_analysis(report)
    if isinstance(report, Evaluation):
        return _describe_evaluation(report)
    return aligned(output_rows(report))


def _columns(table: Table) -> str:
    lines = [table.header, *table.rows]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([line[0].ljust(first), *map(str.rjust, line[1:], widths, strict=True)])
        for line in lines
    )


def _describe_analysis(analysis: Analysis) -> str:
    tables = layer_table(analysis), prediction_table(analysis.options + analysis.best_by_size)
    advice = textwrap.fill(analysis.recommendation, 90, break_on_hyphens=False)
    return "\n\n".join([*map(_columns, tables), advice])


def _describe_benchmark(benchmark: Benchmark) -> str:
    header = "prompt, batch, threads, load s, first token s, prefill /s, decode /s, peak MB"
    rows = [
        (
            *map(str, (each.prompt_tokens, each.batch, each.threads or "all")),
            *(f"{time:.2f}" for time in (each.load_seconds, each.first_token_seconds)),
            *(f"{speed:,.1f}" for speed in (each.prefill_speed, each.decode_speed)),
            f"{each.peak_bytes / 1e6:,.0f}",
        )
        for each in benchmark.timings
    ]
    return _columns(Table(tuple(header.split(", ")), rows))


def _describe_evaluation(evaluation: Evaluation) -> str:
    quality = evaluation.quality
    rows = {
        "Tokens": f"{quality.tokens:,}",
        "Perplexity": f"{quality.perplexity:,.2f}; the original's is "
        f"{quality.reference_perplexity:,.2f}",
        "KL": f"{quality.kl:.4f} nats a token",
        "Top-1": f"{quality.top1:.1%} agree",
    }
    shifts = [
        (str(shift.layer), f"{shift.changed:.1%}", f"{shift.usage:.1%}")
        for shift in evaluation.routing
    ]
    tables = [Table(("layer", "choices changed", "load moved"), shifts)]
    if scores := [
        (score.task, score.metric, f"{score.value:.4f}", f"{score.reference_value:.4f}")
        for score in evaluation.tasks
    ]:
        tables.append(Table(("task", "metric", "model", "original"), scores))
    return "\n\n".join([aligned(rows), *map(_columns, tables)])


def output_rows(report: Report) -> dict[str, str]:
    precision = f" at {report.precision} precision" if report.precision else ""
    shrank = report.output_bytes <= report.source_bytes
    rows = {
        "Wrote": report.output,
        "Size": f"{report.output_bytes / 1e6:,.1f} MB{precision}, "
        f"{'from' if shrank else 'larger than the source, of'} {report.source_bytes / 1e6:,.1f} MB",
        "Parameters": f"{report.parameters:,} of {report.original_parameters:,} "
        f"({report.reduction:.1%} removed)",
    }
    if report.left_out:
        rows["Left out"] = "; ".join(report.left_out)
    if tuning := report.tuning:
        rows["Fine-tuned"] = (
            f"validation KL {tuning.kl:.3f}, from {tuning.curve[0].kl:.3f}, "
            f"in {tuning.curve[-1].tokens:,} tokens"
        )
    if quality := report.quality:
        rows["Quality"] = (
            f"KL {quality.kl:.3f} and top-1 agreement {quality.top1:.1%} with the source, "
            f"on {quality.tokens:,} held-out tokens"
        )
    if parity := report.parity:
        rows["Parity"] = (
            f"KL {parity.kl:.2g} with its weights in torch; logits differ by "
            f"{parity.logit_error:.2g} of their range"
        )
    return rows
