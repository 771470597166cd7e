"""Makes mixture-of-experts models smaller, and exports them for ONNX Runtime."""

from collections.abc import Sequence
from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING, Any

from mobe_converters.progress import Progress
from mobe_converters.reports import (
    Agreement,
    Analysis,
    Benchmark,
    Bundle,
    Estimate,
    Evaluation,
    LayerProfile,
    Prediction,
    Report,
    RoutingShift,
    TaskScore,
    Timing,
    Tuning,
    TuningPoint,
)
from mobe_export import auto_classes
from mobe_export.benchmark import bench
from mobe_runtime import MobeError, load, serve
from mobe_runtime.text import Message

if TYPE_CHECKING:
    from mobe_export.analysis import analyze
    from mobe_export.bundle import package
    from mobe_export.evaluation import eval
    from mobe_export.pipeline import compress, convert, estimate, expand, export, finetune

__all__ = [
    "Agreement",
    "Analysis",
    "Benchmark",
    "Bundle",
    "Estimate",
    "Evaluation",
    "LayerProfile",
    "MobeError",
    "Prediction",
    "Progress",
    "Report",
    "RoutingShift",
    "TaskScore",
    "Timing",
    "Tuning",
    "TuningPoint",
    "analyze",
    "bench",
    "chat",
    "compress",
    "convert",
    "estimate",
    "eval",
    "expand",
    "export",
    "finetune",
    "generate",
    "package",
    "serve",
]

auto_classes.register()


def generate(
    model: str | PathLike[str],
    prompt: str,
    threads: int | None = None,
    device: str = "cpu",
    **options: Any,
) -> str:
    """One answer from an ONNX file. For several, keep the model that `mobe_runtime.load` gives."""
    return load(model, threads, device).generate(prompt, **options)


def chat(
    model: str | PathLike[str],
    messages: Sequence[Message],
    threads: int | None = None,
    device: str = "cpu",
    **options: Any,
) -> str:
    """The assistant's next reply."""
    return load(model, threads, device).chat(messages, **options)


def __getattr__(name: str) -> Any:
    # torch takes seconds to import, which `--help` and `generate` should not wait for.
    if name in __all__:
        module = {"analyze": "analysis", "eval": "evaluation", "package": "bundle"}.get(
            name, "pipeline"
        )
        return getattr(import_module(f"mobe_export.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
