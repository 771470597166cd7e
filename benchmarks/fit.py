"""Time to fit one layer's gate with no calibration: the MoBE authors' train.py, and ours."""

import json
import runpy
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import click
import torch
from safetensors.torch import load_file, save_file

from mobe_converters.checkpoints.sources import open_source
from mobe_converters.devices import fast_dtype
from mobe_converters.factoring.factors import FactorShape
from mobe_converters.factoring.fit import fit_bases
from mobe_converters.factoring.joint import Joint
from mobe_converters.factoring.layer import ExpertLayer
from mobe_converters.planning.reduction import Budget

BASES, THEIR_STEPS = 4, 800
OUR_STEPS = (4, 6, 8, 12, 16, 24, 32, 48, 64)


def theirs(script: Path, gates: torch.Tensor) -> torch.Tensor:
    experts, rows, columns = gates.shape
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tensors = {
            f"model.layers.0.mlp.experts.{expert}.gate_proj.weight": gate.clone()
            for expert, gate in enumerate(gates)
        }
        save_file(tensors, folder / "gates")
        (folder / "index").write_text(json.dumps({"weight_map": dict.fromkeys(tensors, "gates")}))
        settings = {
            "index_path": folder / "index",
            "base_dir": folder,
            "save_path": folder,
            "end_layer": 1,
            "num_matrices": experts,
            "batch_size": experts,
            "rows_per_matrix": rows,
            "truncation": rows,
            "cols": columns,
            "num_B": BASES,
            "num_epochs": THEIR_STEPS,
        }
        sys.argv = [str(script), *(f"--{key}={value}" for key, value in settings.items())]
        with redirect_stdout(sys.stderr):
            runpy.run_path(str(script), run_name="__main__")
        result = load_file(folder / "model_layers_0_mlp_gate_proj_weight.safetensors")
        return torch.stack([result[f"experts_{i}_gate_proj_weight"] for i in range(experts)])


def ours(layer: ExpertLayer, shape: FactorShape, steps: int) -> torch.Tensor:
    generator, dtype = torch.Generator().manual_seed(0), layer.matrices["gate"][0].dtype
    problem = layer.problem("gate")
    (bases,) = fit_bases(Joint.of(problem), shape, steps, generator, dtype)
    return problem.complete(bases).factors.rebuild()


@click.command(help=__doc__)
@click.argument("script", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--original", required=True, help="A folder or a hub id.")
@click.option("--layer", default=12)
def main(script: Path, original: str, layer: int) -> None:
    source = open_source(original)
    gates, geometry = source.dense_experts(layer, "gate")[:], source.geometry

    def error(fitted: torch.Tensor) -> float:
        return float((fitted - gates).square().sum() / gates.float().square().sum())

    start = time.perf_counter()
    target = error(theirs(script, gates))
    their_seconds = time.perf_counter() - start
    print("| fit | steps | error | seconds | times as fast |\n|---|---|---|---|---|")
    print(f"| the authors' | {THEIR_STEPS} | {target:.3f} | {their_seconds:.1f} | 1 |")

    # As many parameters as theirs, or a few fewer.
    shape = Budget(geometry, 1, source.parameters).smallest
    size = geometry.short * (geometry.experts * geometry.short + BASES * geometry.long)
    spare = int(shape.saving(geometry)) - (geometry.parameters - size)
    shape = replace(shape, pool_blocks=shape.pool_blocks + spare // (shape.block * geometry.long))
    for dtype in dict.fromkeys((fast_dtype(torch.device("cpu")), torch.float32)):
        for steps in OUR_STEPS:
            start = time.perf_counter()
            reached = error(ours(ExpertLayer(geometry, {"gate": gates}, None, dtype), shape, steps))
            seconds = time.perf_counter() - start
            if reached <= target:
                break
        cells = f"{steps} | {reached:.3f} | {seconds:.1f} | {their_seconds / seconds:.0f}"
        print(f"| ours, in {str(dtype).removeprefix('torch.')} | {cells} |")


if __name__ == "__main__":
    main()
