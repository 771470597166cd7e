"""The command line: parse, call the public API, print."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import click

import mobe_export
from mobe_converters.options import (
    ACTIVATIONS,
    DEFAULT_PRECISION,
    DEFAULT_REDUCTION,
    DTYPES,
    EFFORTS,
    EVALUATION_TOKENS,
    FORMS,
    LOSSES,
    MEMORY_MODES,
    PLATFORMS,
    PRECISIONS,
    PURPOSES,
    SHARING_MODES,
    TARGETS,
    TUNING_TOKENS,
    BenchOptions,
    CompressOptions,
    Deployment,
    TuningOptions,
)
from mobe_export.terminal import Result, TerminalProgress, describe
from mobe_runtime import cli as runtime_cli
from mobe_runtime.cli import SETTINGS, Commands, Decorator, model_file, placed_model, together


@click.group(cls=Commands, context_settings=SETTINGS, commands=dict(runtime_cli.main.commands))
@click.version_option(package_name="mobe-export")
def main() -> None:
    """Make a mixture-of-experts model smaller, and run it on ONNX Runtime.

    \b
    mobe-export convert --in ibm-granite/granite-3.1-1b-a400m-instruct --out mobe.onnx
    mobe-export generate --model mobe.onnx --prompt "What is the capital of France?"
    """
    # torch's large temporaries otherwise spend a quarter of a CPU run on page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # A model's problems are reported once, by us.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def _in_and_out(source: str, out: str, out_help: str) -> Decorator:
    return together(
        click.option("--in", "source", required=True, metavar="SRC", help=source),
        click.option("--out", required=True, metavar=out, help=out_help),
    )


_ANY_SOURCE = "A folder, a hub id, or a short name such as qwen3-30b."
_ANY_TEXT = "Text, JSON Lines, or a hub data set as OWNER/NAME[:CONFIG[:SPLIT]]."
_to_onnx = together(
    _in_and_out(_ANY_SOURCE, "FILE.onnx", "The model; its weights go to FILE.onnx.data."),
    click.option(
        "--precision",
        type=click.Choice(PRECISIONS),
        show_default=DEFAULT_PRECISION,
        help="Of the exported weights. int4 gives more bits to the matrices that matter most.",
    ),
    click.option(
        "--max-size",
        metavar="SIZE",
        help="The least error in so many bytes, such as 600MB. It replaces --precision.",
    ),
    click.option(
        "--target",
        type=click.Choice(TARGETS),
        default=Deployment.target,
        help="Where the model will run. A file for cuda runs on a CPU too.",
    ),
    click.option(
        "--stages", default=Deployment.stages, help="Divide the layers among so many GPUs."
    ),
)
_REDUCTION = "The share of the model's parameters to remove. 0 keeps the experts whole."
_resuming = together(
    click.option("--seed", default=CompressOptions.seed, help="The same seed, the same result."),
    click.option(
        "--work-dir",
        metavar="DIR",
        show_default="beside --out, or here",
        help="For the resume files.",
    ),
)
_calibrating = together(
    click.option(
        "--effort",
        type=click.Choice(list(EFFORTS)),
        default=CompressOptions.effort,
        help="More calibration text and longer fits give a closer model. "
        "A thorough convert also fine-tunes.",
    ),
    click.option(
        "--calibration",
        metavar="FILE|DATASET|none",
        show_default="built-in text",
        help=_ANY_TEXT,
    ),
    _resuming,
)
_factoring = together(
    click.option(
        "--form",
        type=click.Choice(FORMS),
        default=CompressOptions.form,
        help="Experts select rows from the bases, or mix them as in the paper.",
    ),
    click.option(
        "--activation",
        type=click.Choice(ACTIVATIONS),
        show_default=ACTIVATIONS[0],
        help="Of the mixed bases.",
    ),
    click.option(
        "--bases",
        type=int,
        help="Factor every gate and up with so many bases. It replaces --reduction.",
    ),
    click.option("--rank", type=int, show_default="by the experts' shape", help="Rows in a basis."),
    click.option(
        "--share-bases",
        type=click.Choice(SHARING_MODES),
        default=CompressOptions.share_bases,
        help="Within each layer, between layers where that lowers the error, or between all.",
    ),
    click.option(
        "--bases-from",
        metavar="DIR",
        help="Start from the bases of this MoBE checkpoint, of a variant of the same model.",
    ),
)
_top_k = click.option(
    "--top-k", type=int, show_default="the model's", help="Route each token to fewer experts."
)
_device = click.option(
    "--device", metavar="DEVICE", show_default="a GPU if there is one", help="cpu, cuda or cuda:N."
)
_single_pass = click.option(
    "--single-pass",
    is_flag=True,
    help="For a small disk: drop each downloaded shard once used. The result is less exact.",
)
_page = click.option("--report", metavar="FILE.html", help="Also write a page with plots.")
_json = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
_reporting = together(
    click.option("--force", is_flag=True, help="Replace an existing output."), _json
)


def _print(report: Result, as_json: bool) -> None:
    click.echo(json.dumps(asdict(report), indent=2) if as_json else describe(report))


def _run(function: Callable[..., Result], as_json: bool, **arguments: Any) -> None:
    with TerminalProgress() as progress:
        report = function(progress=progress, **arguments)
    _print(report, as_json)


def _run_together(function: Callable[..., Result], as_json: bool, **arguments: Any) -> None:
    """Under torchrun, with the other ranks. The first speaks for all."""
    distributed = "TORCHELASTIC_RUN_ID" in os.environ
    if distributed and os.environ["RANK"] != "0":
        function(distributed=True, **arguments)
    else:
        _run(function, as_json, distributed=distributed, **arguments)


@main.command(epilog="Example: convert --in granite-1b --out mobe.onnx --max-size 600MB")
@_to_onnx
@click.option(
    "--reduction",
    type=float,
    show_default=f"{DEFAULT_REDUCTION}, or as --max-size finds best",
    help=_REDUCTION,
)
@_factoring
@_top_k
@_calibrating
@click.option("--keep-checkpoint", metavar="DIR", help="Also write the MoBE checkpoint here.")
@_page
@_single_pass
@click.option(
    "--dry-run", is_flag=True, help="Print the download, disk, memory and time, and stop."
)
@_device
@_reporting
def convert(dry_run: bool, as_json: bool, force: bool, **arguments: Any) -> None:
    """Compress a model and export it to ONNX. If it is killed, run it again to resume."""
    if dry_run:
        _print(mobe_export.estimate(**arguments), as_json)
    else:
        _run_together(mobe_export.convert, as_json, force=force, **arguments)


@main.command(epilog="Example: analyze --in granite-1b --report granite.html")
@click.option("--in", "source", required=True, metavar="SRC", help=_ANY_SOURCE)
@_page
@_calibrating
@_device
@_reporting
def analyze(**arguments: Any) -> None:
    """Predict what each reduction, precision and size would cost."""
    _run(mobe_export.analyze, **arguments)


@main.command(epilog="Example: compress --in granite-1b --out smaller")
@_in_and_out(_ANY_SOURCE, "DIR", "The MoBE checkpoint.")
@click.option("--reduction", type=float, show_default=str(DEFAULT_REDUCTION), help=_REDUCTION)
@_factoring
@_top_k
@_calibrating
@_single_pass
@_device
@_reporting
def compress(**arguments: Any) -> None:
    """Factor a model's experts into a MoBE checkpoint."""
    _run_together(mobe_export.compress, **arguments)


@main.command(epilog="Example: finetune --in smaller --teacher granite-1b --out tuned")
@_in_and_out("A MoBE checkpoint.", "DIR", "The fine-tuned checkpoint.")
@click.option("--teacher", required=True, metavar="SRC", help=f"The original. {_ANY_SOURCE}")
@click.option(
    "--data", metavar="FILE|DATASET", show_default="text that the teacher writes", help=_ANY_TEXT
)
@click.option(
    "--tokens",
    type=int,
    show_default=f"at most {TUNING_TOKENS}, or with --epochs all of --data",
    help="To train on, over all epochs.",
)
@click.option("--epochs", type=int, help="Passes over the text.")
@click.option(
    "--loss",
    type=click.Choice(LOSSES),
    default=TuningOptions.loss,
    help="KL, or 0.7 of the logits' squared error and 0.3 of cross-entropy.",
)
@click.option("--rate", default=TuningOptions.rate, help="Multiplies the step size.")
@click.option("--batch-tokens", default=TuningOptions.batch_tokens, help="In each step.")
@click.option(
    "--memory",
    type=click.Choice(MEMORY_MODES),
    show_default="the fastest that fits",
    help="Hold weights and activations, only the weights, or one block at a time.",
)
@_resuming
@_device
@_reporting
def finetune(**arguments: Any) -> None:
    """Distil a MoBE checkpoint from its original. If it is killed, run it again to resume."""
    _run_together(mobe_export.finetune, **arguments)


@main.command(epilog="Example: export --in smaller --out mobe.onnx --precision int8")
@_to_onnx
@_top_k
@_calibrating
@_device
@_reporting
def export(**arguments: Any) -> None:
    """Export a MoBE or a plain checkpoint to ONNX. For int4 and --max-size, it calibrates first."""
    _run_together(mobe_export.export, **arguments)


@main.command(epilog="Example: expand --in smaller --out plain")
@_in_and_out("A MoBE checkpoint.", "DIR", "The plain checkpoint.")
@click.option(
    "--dtype",
    type=click.Choice(list(DTYPES)),
    help="Round every weight to this. By default rebuilt experts are fp32, and exact.",
)
@_reporting
def expand(**arguments: Any) -> None:
    """Turn a MoBE checkpoint back into a plain one. Other engines can load that."""
    _run(mobe_export.expand, **arguments)


@main.command(epilog="Example: eval --in mobe.onnx --against granite-1b")
@click.option(
    "--in", "source", required=True, metavar="MODEL", help="An ONNX file or a checkpoint."
)
@click.option("--against", required=True, metavar="SRC", help=f"The original. {_ANY_SOURCE}")
@click.option(
    "--text", metavar="FILE|DATASET", show_default="built-in held-out text", help=_ANY_TEXT
)
@click.option("--tokens", default=EVALUATION_TOKENS, help="At most so many, from the text's start.")
@click.option(
    "--tasks", default="", metavar="A,B", help="Of lm-evaluation-harness: names or YAML files."
)
@click.option("--limit", type=int, help="At most so many examples of each task.")
@_device
@_json
def eval(**arguments: Any) -> None:
    """Compare with the original. Gives perplexity, KL, top-1 agreement and routing."""
    _run(mobe_export.eval, **arguments)


def _counts(name: str, default: tuple[int, ...], about: str) -> Decorator:
    return click.option(name, type=int, multiple=True, default=default, help=f"{about} Repeatable.")


@main.command(epilog="Example: bench --model mobe.onnx --batch 1 --batch 8")
@placed_model
@_counts("--prompt-tokens", BenchOptions.prompt_tokens, "In each sequence.")
@_counts("--batch", BenchOptions.batch, "Sequences that decode together.")
@_counts("--threads", BenchOptions.threads, "By default, one a core.")
@click.option("--steps", default=BenchOptions.steps, help="Of decoding, in each round.")
@click.option("--rounds", default=BenchOptions.rounds, help="Speeds are their medians.")
@_json
def bench(**arguments: Any) -> None:
    """Measure prefill, decoding, the first token, loading and memory."""
    _run(mobe_export.bench, **arguments)


@main.command(epilog="Example: package --model mobe.onnx --out bundle --for edge")
@model_file
@click.option("--out", required=True, metavar="DIR", help="The bundle.")
@click.option(
    "--for",
    "purpose",
    type=click.Choice(PURPOSES),
    default=PURPOSES[0],
    help="edge also loads in onnxruntime-genai; server adds a Dockerfile.",
)
@click.option(
    "--platform", type=click.Choice(PLATFORMS), show_default="this one", help="Cross-compile."
)
@_reporting
def package(**arguments: Any) -> None:
    """Bundle the model in a folder. It runs with no torch, transformers or compiler."""
    _run(mobe_export.package, **arguments)
