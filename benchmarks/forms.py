"""Each form and sharing mode on a few layers, at equal parameters, judged on unseen tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import click
import torch

from mobe_converters.calibration.statistics import Calibration
from mobe_converters.checkpoints.sources import open_source
from mobe_converters.factoring.factors import Factors, FactorShape
from mobe_converters.factoring.fit import fit_bases
from mobe_converters.factoring.joint import Joint
from mobe_converters.factoring.layer import ExpertLayer
from mobe_converters.factoring.metric import first_order_costs
from mobe_converters.factoring.problem import Problem
from mobe_converters.options import CompressOptions
from mobe_converters.planning.reduction import Budget
from mobe_converters.progress import SILENT
from mobe_converters.team import Team

BASES, UNSEEN_TOKENS = 4, 16_384


def fit(problems: Sequence[Problem], shape: FactorShape, steps: int) -> list[Factors]:
    """With one pool, as large as all of theirs would be."""
    joint = Joint.of(*problems)
    shape = replace(shape, pool_blocks=shape.pool_blocks * len(problems))
    found = fit_bases(joint, shape, steps, torch.Generator().manual_seed(0), torch.bfloat16)
    return [each.complete(bases).factors for each, bases in zip(problems, found, strict=True)]


def unseen_kl(layer: ExpertLayer, projection: str, factors: Factors) -> float:
    assert layer.trace is not None
    rebuilt, whole = factors.rebuild(), layer.matrices[projection][:]
    error = rebuilt if layer.geometry.pool_along_hidden else rebuilt.mT
    error -= whole.mT if projection == "down" else whole
    unseen = layer.trace.part(slice(-UNSEEN_TOKENS, None))
    errors = {projection: error}
    return first_order_costs(unseen, layer.matrices, errors, layer.dtype, layer.gating)[projection]


def shapes(budget: Budget) -> Mapping[str, FactorShape]:
    select, mix = budget.smallest, replace(budget, activation="silu").with_bases(BASES)
    spare = select.saving(budget.geometry) - mix.saving(budget.geometry)
    blocks = select.pool_blocks + int(spare // (select.block * budget.geometry.long))
    return {"select": replace(select, pool_blocks=blocks), "mix": mix}


@click.command(help=__doc__)
@click.option("--original", required=True, help="A folder or a hub id.")
@click.option("--work-dir", required=True, type=Path, help="Keeps the calibration for later runs.")
@click.option("--layer", "numbers", multiple=True, default=(11, 12))
@click.option("--projection", default="up")
@torch.no_grad()
def main(original: str, work_dir: Path, numbers: Sequence[int], projection: str) -> None:
    source = open_source(original)
    calibration = Calibration(source, CompressOptions(), Team(torch.device("cpu")), needed=True)
    work_dir.mkdir(exist_ok=True)
    layers = [*map(calibration.gather(work_dir, SILENT).experts, numbers)]
    problems = [layer.on_tokens(slice(-UNSEEN_TOKENS)).problem(projection) for layer in layers]
    ways = shapes(Budget(source.geometry, 1, source.parameters))
    print("| form | sharing | first-order KL |\n|---|---|---|")
    for name, sharing in (("select", "layer"), ("select", "global"), ("mix", "layer")):
        groups = [problems] if sharing == "global" else [[problem] for problem in problems]
        steps = calibration.effort.steps
        fitted = [factors for group in groups for factors in fit(group, ways[name], steps)]
        kl = sum(map(unseen_kl, layers, [projection] * len(layers), fitted, strict=True))
        print(f"| {name} | {sharing} | {kl:.5f} |", flush=True)


if __name__ == "__main__":
    main()
