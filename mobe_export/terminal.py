"""Progress on standard error, and reports as text."""

import time
from types import TracebackType

from rich import progress as bars
from rich.console import Console

from mobe_converters.progress import Progress
from mobe_converters.reports import Evaluation, Report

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

    def __enter__(self) -> "TerminalProgress":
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


def describe(report: Report | Evaluation) -> str:
    return _describe_output(report) if isinstance(report, Report) else _describe_evaluation(report)


def _aligned(rows: dict[str, str]) -> str:
    return "\n".join(f"{name:<11} {value}" for name, value in rows.items())


def _describe_evaluation(evaluation: Evaluation) -> str:
    quality = evaluation.quality
    rows = {
        "Tokens": f"{quality.tokens:,}",
        "Perplexity": f"{quality.perplexity:,.2f}; the original's is "
        f"{quality.reference_perplexity:,.2f}",
        "KL": f"{quality.kl:.4f} nats a token",
        "Top-1": f"{quality.top1:.1%} agree",
    }
    layers = (
        f"{shift.layer:>5}  {shift.changed:>15.1%}  {shift.usage:>10.1%}"
        for shift in evaluation.routing
    )
    return "\n".join([_aligned(rows), "", "layer  choices changed  load moved", *layers])


def _describe_output(report: Report) -> str:
    precision = f" at {report.precision}" if report.precision else ""
    rows = {
        "Wrote": report.output,
        "Size": f"{report.output_bytes / 1e6:,.1f} MB{precision}, "
        f"from {report.source_bytes / 1e6:,.1f} MB",
        "Parameters": f"{report.parameters:,} of {report.original_parameters:,} "
        f"({report.reduction:.1%} removed)",
    }
    if quality := report.quality:
        rows["Quality"] = (
            f"KL {quality.kl:.3f} and top-1 agreement {quality.top1:.1%} with the original, "
            f"on {quality.tokens:,} held-out tokens"
        )
    if parity := report.parity:
        rows["Parity"] = (
            f"KL {parity.kl:.2g} with the checkpoint; logits differ by "
            f"{parity.logit_error:.2g} of their range"
        )
    return _aligned(rows)
