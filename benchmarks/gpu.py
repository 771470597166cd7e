"""The experts node on a GPU, beside transformers and beside rebuilding, and one layer's fit."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from torch.nn import functional
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from layers import LAYERS, bytes_read, planned_shapes, random_layer, random_routing
from mobe_converters.cuda_ops import PackedExperts
from mobe_converters.devices import deterministic
from mobe_converters.factoring.fit import fit_bases
from mobe_converters.factoring.joint import Joint
from mobe_converters.factoring.layer import ExpertLayer
from mobe_converters.factoring.metric import Trace
from mobe_converters.geometry import PROJECTIONS, Geometry
from mobe_converters.options import EFFORTS
from mobe_converters.stacks import Room

TOKENS = (1, 8, 64, 4096)
ENCODINGS = ("int4", "int5", "int8", "bf16")  # the default mixes 4 to 8 bits, and averages 4.9
ROUTINGS = 8  # in turn, so that the weights do not stay in the cache
GPU, BF16 = torch.device("cuda"), torch.bfloat16
Routing = tuple[torch.Tensor, ...]


def seconds(run: Callable[[], object], repeats: int = 3) -> float:
    least = float("inf")
    for _ in range(1 + repeats):
        torch.cuda.synchronize()
        started = time.perf_counter()
        run()
        torch.cuda.synchronize()
        least = min(least, time.perf_counter() - started)
    return least


def each_call(module: Callable[..., object], routings: list[Routing], captures: bool) -> float:
    """Replayed as a CUDA graph, where the module allows that."""

    def run() -> None:
        for routing in routings:
            module(*routing)

    if not captures:
        return seconds(run) / len(routings)
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return seconds(graph.replay) / len(routings)


def transformers_seconds(
    geometry: Geometry, routings: dict[int, list[Routing]]
) -> dict[int, float]:
    """Of its fastest implementation, on the uncompressed layer."""
    experts, _, hidden, width = vars(geometry).values()
    config: Any = Qwen3MoeConfig(
        hidden_size=hidden, moe_intermediate_size=width, num_experts=experts
    )
    with torch.device("meta"):
        module = Qwen3MoeExperts(config).to(BF16)
    for weight in module.to_empty(device=GPU).parameters():
        weight.normal_(std=hidden**-0.5)
    best = dict.fromkeys(routings, float("inf"))
    for tokens, cases in routings.items():
        # batched_mm copies an expert for every slot.
        for name in ("eager", "grouped_mm", "batched_mm")[: 3 if tokens <= 8 else 2]:
            config._experts_implementation = name
            best[tokens] = min(best[tokens], each_call(module, cases, captures=name != "eager"))
    return best


def rebuilding_seconds(geometry: Geometry) -> float:
    """Of making every gate and up as the paper does, before any token meets them."""
    experts, _, hidden, width = vars(geometry).values()
    random = partial(torch.randn, device=GPU, dtype=BF16)
    bases, own = random(experts // 4, width * hidden), random(experts, width, width)
    shares = random(experts, experts // 4).softmax(1)
    return 2 * seconds(lambda: own @ functional.silu(shares @ bases).view(-1, width, hidden))


def node_rows(name: str, geometry: Geometry, bandwidth: float) -> Iterator[str]:
    routings: dict[int, list[Routing]] = {}
    for tokens in TOKENS:
        drawn = (random_routing(geometry, tokens) for _ in range(ROUTINGS))
        routings[tokens] = [(h.to(GPU, BF16), c.to(GPU), w.to(GPU, BF16)) for h, _, c, w in drawn]
    peer, rebuilding = transformers_seconds(geometry, routings), rebuilding_seconds(geometry)
    for encoding in ENCODINGS:
        with GPU:
            layer = random_layer(geometry, encoding)
        module = PackedExperts(layer, geometry, GPU)
        for tokens, cases in routings.items():
            ours = each_call(module, cases, captures=True)
            read = sum(bytes_read(layer, chosen) for _, chosen, _ in cases) / len(cases)
            yield (
                f"| {name} | {encoding} | {tokens} | {1e6 * ours:,.0f} | {peer[tokens] / ours:.2f} "
                f"| {(rebuilding + peer[tokens]) / ours:.1f} | {read / ours / bandwidth:.0%} |"
            )


def random_experts(geometry: Geometry) -> ExpertLayer:
    """With a random trace. The weights wait in the host's memory, as a checkpoint's do."""
    tokens, room = EFFORTS["standard"].tokens, Room(GPU)
    with GPU:
        hidden, _, chosen, weights = random_routing(geometry, tokens)
        states = hidden.to(BF16), torch.randn_like(hidden, dtype=BF16)
        trace = Trace(states[0], chosen.int(), weights, states[1], torch.randn(tokens))
        stored = torch.randn(geometry.parameters, dtype=BF16).mul_(geometry.hidden**-0.5).cpu()
    matrices = {name: room.placed(stored.view(geometry.shape(name))) for name in PROJECTIONS}
    return ExpertLayer(geometry, matrices, trace, BF16, room=room)


@deterministic()
def fit_seconds(layer: ExpertLayer) -> float:
    """At the standard effort."""
    steps, started = EFFORTS["standard"].steps, time.perf_counter()
    for name, shape in planned_shapes(layer.geometry).items():
        problem, generator = layer.problem(name), torch.Generator().manual_seed(0)
        problem.complete(*fit_bases(Joint.of(problem), shape, steps, generator, BF16))
        del problem
    return time.perf_counter() - started


@click.command(help=__doc__)
@click.option("--out", type=click.Path(path_type=Path), help="Also write the tables here.")
@torch.no_grad()
def main(out: Path | None) -> None:
    words = torch.ones(2**30, dtype=torch.float32, device=GPU)
    bandwidth = words.nbytes / seconds(words.sum)
    del words
    lines = [
        f"{torch.cuda.get_device_name()}, which reads {bandwidth / 1e9:,.0f} GB a second.\n",
        "| layer | weights | tokens | ours, µs | times transformers | times rebuilding "
        "| of the bandwidth |",
        "|---" * 7 + "|",
    ]
    for name in ("Qwen3-30B", "DeepSeek-V3"):
        lines += node_rows(name, LAYERS[name], bandwidth)
    print("\n".join(lines), flush=True)
    fitting = fit_seconds(random_experts(LAYERS["DeepSeek-V3"]))
    lines.append(f"\nFitting one DeepSeek-V3 layer takes {fitting:.0f} s.")
    print(lines[-1])
    if out:
        out.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
