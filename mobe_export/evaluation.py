"""`eval` as a function."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from os import fspath
from pathlib import Path

import torch

from mobe_converters.calibration.windows import evaluation_windows
from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.metadata import read_metadata, same_tokens
from mobe_converters.checkpoints.sources import open_source
from mobe_converters.devices import choose_device
from mobe_converters.evaluation.runs import CheckpointRun, Run, TappedModel
from mobe_converters.evaluation.scores import agreement, routing_shifts
from mobe_converters.options import EVALUATION_TOKENS
from mobe_converters.progress import SILENT, Progress
from mobe_converters.reports import Evaluation, TaskScore
from mobe_export.outputs import StrPath
from mobe_runtime.contract import Metadata
from mobe_runtime.errors import MobeError


def eval(
    source: StrPath,
    against: StrPath,
    *,
    text: StrPath | None = None,
    tokens: int = EVALUATION_TOKENS,
    tasks: str | Sequence[str] = (),
    limit: int | None = None,
    device: str | None = None,
    progress: Progress = SILENT,
) -> Evaluation:
    """Compares an ONNX file or a checkpoint with the original, on the first `tokens` of `text`.

    `tasks` are lm-evaluation-harness's, each cut to `limit` examples.
    """
    torch_device = choose_device(device)
    path = Path(source).expanduser()
    is_onnx = path.is_file() or (path.suffix.lower() == ".onnx" and not path.is_dir())
    model = TappedModel(path) if is_onnx else open_source(source)
    original = open_source(against, "--against")
    metadata = read_metadata(original)
    own = model.decoder.metadata if isinstance(model, TappedModel) else read_metadata(model)
    if _sizes(model) != _sizes(original) or not same_tokens(own, metadata):
        raise MobeError(
            f"--in {source} was not made from --against {against}: their tokenizers, "
            "vocabulary sizes or experts differ."
        )
    name = None if text is None else fspath(text)
    windows = evaluation_windows(name, metadata, original.config.vocab_size, tokens)
    names = [name.strip() for name in tasks.split(",")] if isinstance(tasks, str) else tasks
    scores = []
    if tasks:
        scores = _task_scores(names, limit, model, original, metadata, torch_device, progress)
    run: Run = (
        model.run(windows)
        if isinstance(model, TappedModel)
        else CheckpointRun(model, windows, torch_device, "Running the model", progress)
    )
    reference = CheckpointRun(original, windows, torch_device, "Running the original", progress)
    quality = agreement(run, reference, windows, progress)
    return Evaluation(quality, routing_shifts(run, reference, original.geometry.experts), scores)


def _task_scores(
    names: Sequence[str],
    limit: int | None,
    model: TappedModel | Checkpoint,
    original: Checkpoint,
    metadata: Metadata,
    device: torch.device,
    progress: Progress,
) -> list[TaskScore]:
    if find_spec("lm_eval") is None:
        raise MobeError("--tasks needs lm-evaluation-harness: pip install 'mobe-export[tasks]'.")
    from mobe_converters.evaluation.tasks import Tasks, checkpoint_scorer, onnx_scorer

    tasks = Tasks(names, limit)
    scorer = (
        onnx_scorer(model.decoder)
        if isinstance(model, TappedModel)
        else checkpoint_scorer(model, device)
    )
    ours = tasks.run(scorer, metadata, "Tasks, the model", progress)
    theirs = tasks.run(
        checkpoint_scorer(original, device), metadata, "Tasks, the original", progress
    )
    return [TaskScore(*key, value, theirs[key]) for key, value in ours.items()]


def _sizes(model: TappedModel | Checkpoint) -> tuple[int, Mapping[int, int]]:
    """Of the vocabulary, and of each layer's set of experts."""
    if isinstance(model, TappedModel):
        return model.decoder.vocabulary, model.experts
    experts = dict.fromkeys(model.moe_layers, model.geometry.experts)
    return model.config.vocab_size, experts
