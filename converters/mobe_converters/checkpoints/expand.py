"""A MoBE checkpoint back to the family's plain one."""

from pathlib import Path

import torch

from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.names import CONFIG_FILE
from mobe_converters.checkpoints.store import write_index
from mobe_converters.files import write_json, write_tensors, writing
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.progress import Progress
from mobe_converters.stacks import gathered


def plain_bytes(checkpoint: Checkpoint, dtype: torch.dtype | None) -> int:
    if dtype is not None:
        return checkpoint.original_parameters * dtype.itemsize
    if checkpoint.is_quantised:
        return checkpoint.original_parameters * 4
    # A rebuilt gate or up widens the other where a family fuses them, so count all experts.
    experts = len(checkpoint.moe_layers) * len(PROJECTIONS) * checkpoint.geometry.parameters
    return (checkpoint.original_parameters - experts) * checkpoint.dtype.itemsize + experts * 4


def write_plain(
    checkpoint: Checkpoint, folder: Path, dtype: torch.dtype | None, progress: Progress
) -> None:
    """With no `dtype`, nothing is rounded: rebuilt and quantised weights are widened."""
    with writing(folder):
        folder.mkdir()
    progress.start("Expanding", len(checkpoint.layers) + 1)
    for layer in (None, *checkpoint.layers):
        tensors = checkpoint.published_tensors(layer)
        if layer is not None and layer in checkpoint.moe_layers:
            matrices = {
                name: gathered(checkpoint.dense_experts(layer, name), dtype) for name in PROJECTIONS
            }
            tensors |= checkpoint.published_layout.tensors(
                checkpoint.published_block(layer), matrices
            )
            del matrices
        # Routers' biases are published in fp32, since their differences are small.
        for name in tensors.keys() - map(checkpoint.family.published_name, checkpoint.buffers):
            tensors[name] = tensors[name].to(dtype or tensors[name].dtype)
        write_tensors(folder / checkpoint.shard_name(layer), tensors)
        progress.advance()
    write_index(folder)
    checkpoint.copy_companions(folder)
    settings = {k: v for k, v in checkpoint.settings.items() if k != "quantization_config"}
    if "num_nextn_predict_layers" in settings:
        settings["num_nextn_predict_layers"] = 0
    if dtype is not None:
        key = "torch_dtype" if "torch_dtype" in settings else "dtype"
        settings[key] = str(dtype).removeprefix("torch.")
    write_json(folder / CONFIG_FILE, settings)
