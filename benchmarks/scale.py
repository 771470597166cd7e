"""Time and peak memory of `convert` and `generate` on a random FP8 model of DeepSeek-V3's kind."""

import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import click
import torch
from safetensors.torch import save_file

from mobe_converters.checkpoints.names import CONFIG_FILE
from mobe_converters.checkpoints.sources import open_outline, open_source
from mobe_converters.checkpoints.store import write_index

BLOCK = 128
SPREAD = 0.02
CODE_SPREAD = 64


def random_tensors(name: str, shape: tuple[int, ...]) -> dict[str, torch.Tensor]:
    if len(shape) == 1:
        return {name: torch.ones(shape, dtype=torch.bfloat16)}
    if "_proj" not in name:
        return {name: torch.randn(shape, dtype=torch.bfloat16).mul_(SPREAD)}
    scales = torch.full([math.ceil(side / BLOCK) for side in shape], SPREAD / CODE_SPREAD)
    codes = torch.randn(shape).mul_(CODE_SPREAD).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}


@click.group(help=__doc__, context_settings={"show_default": True})
def main() -> None:
    pass


@main.command()
@click.argument("config", type=click.Path(exists=True, path_type=Path))
@click.argument("folder", type=click.Path(path_type=Path))
@click.argument("changes", nargs=-1)
@click.option("--tokenizer", default="granite-1b", help="The model to take it from.")
def make(config: Path, folder: Path, changes: tuple[str, ...], tokenizer: str) -> None:
    """From the published CONFIG, with CHANGES such as num_hidden_layers=1."""
    changed = {key: json.loads(value) for key, value in (each.split("=") for each in changes)}
    folder.mkdir()
    (folder / CONFIG_FILE).write_text(json.dumps(json.loads(config.read_text()) | changed))
    open_source(tokenizer).copy_companions(folder)
    model = open_outline(folder)
    torch.manual_seed(0)
    for layer in (None, *model.layers):
        shapes = {name: model.shapes[name] for name in model.names(layer)}
        if layer is not None and layer in model.moe_layers:
            shapes |= model.published_layout.shapes(model.block(layer), model.geometry)
        tensors = {k: v for each in shapes.items() for k, v in random_tensors(*each).items()}
        save_file(tensors, folder / model.shard_name(layer))
    write_index(folder)


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(arguments: tuple[str, ...]) -> None:
    """Runs mobe-export with these ARGUMENTS."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "mobe_export", *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    print(f"{time.perf_counter() - started:.0f} s, {usage.ru_maxrss * 1024 / 1e9:.1f} GB")
    sys.exit(os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main()
