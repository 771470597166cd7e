"""A MoBE checkpoint back to the family's plain one."""

from pathlib import Path

import torch

from mobe_converters.checkpoints.checkpoint import CONFIG_FILE, Checkpoint
from mobe_converters.checkpoints.mobe import MobeCheckpoint
from mobe_converters.checkpoints.store import write_index
from mobe_converters.files import write_json, write_tensors, writing
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.progress import Progress


def plain_bytes(checkpoint: MobeCheckpoint, dtype: torch.dtype | None) -> int:
    if dtype is not None:
        return checkpoint.original_parameters * dtype.itemsize
    # A rebuilt gate or up widens the other where a family fuses them, so count all experts.
    experts = len(checkpoint.moe_layers) * len(PROJECTIONS) * checkpoint.geometry.parameters
    return (checkpoint.original_parameters - experts) * checkpoint.dtype.itemsize + experts * 4


def write_plain(
    checkpoint: Checkpoint, folder: Path, dtype: torch.dtype | None, progress: Progress
) -> None:
    """With no `dtype`, nothing is rounded: rebuilt experts are fp32, and the rest as stored."""
    with writing(folder):
        folder.mkdir()
    progress.start("Expanding", len(checkpoint.layers) + 1)
    for layer in (None, *checkpoint.layers):
        tensors = checkpoint.published_tensors(layer)
        if layer is not None and layer in checkpoint.moe_layers:
            matrices = {name: checkpoint.dense_experts(layer, name) for name in PROJECTIONS}
            tensors |= checkpoint.family.experts.tensors(checkpoint.block(layer), matrices)
        write_tensors(
            folder / checkpoint.shard_name(layer),
            {name: tensor.to(dtype or tensor.dtype) for name, tensor in tensors.items()},
        )
        progress.advance()
    write_index(folder)
    checkpoint.copy_companions(folder)
    settings = dict(checkpoint.settings)
    if dtype is not None:
        key = "torch_dtype" if "torch_dtype" in settings else "dtype"
        settings[key] = str(dtype).removeprefix("torch.")
    write_json(folder / CONFIG_FILE, settings)
