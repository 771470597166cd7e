"""The experts node on a CPU, beside ONNX Runtime's QMoE on the uncompressed layer."""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import onnx_ir as ir
import torch

from bandwidth import memory_bandwidth
from layers import LAYERS, bytes_read, random_layer, random_routing
from mobe_converters.geometry import Geometry
from mobe_converters.onnx_export.functions import FLOAT, MICROSOFT
from mobe_converters.onnx_export.graph import ModelGraph
from mobe_converters.onnx_export.nodes import typed
from mobe_runtime.sessions import open_session

INPUTS = {"hidden": FLOAT, "logits": FLOAT, "experts": ir.DataType.INT64, "routing": FLOAT}
BLOCK = 128  # QMoE multiplies in int8 only with scales by block
SECONDS = 1.0  # for each case, at least


def session_of(
    path: Path, threads: int, add_node: Callable[[ModelGraph, list[ir.Value]], ir.Value]
) -> Any:
    inputs = [
        typed(name, dtype, [1, None, None][name == "logits" :]) for name, dtype in INPUTS.items()
    ]
    with path.with_suffix(".data").open("wb") as data:
        graph = ModelGraph(data)
        ir.save(graph.model(inputs, [add_node(graph, inputs)], {}), path)
    return open_session(path, threads)


def stock_node(
    graph: ModelGraph, inputs: list[ir.Value], geometry: Geometry, bits: int
) -> ir.Value:
    experts, _, hidden, width = vars(geometry).values()
    weights: list[ir.Value | None] = []
    for name, rows, columns in (("fc1", 2 * width, hidden), ("fc2", hidden, width)):
        codes = torch.randint(256, (experts, rows, columns * bits // 8), dtype=torch.uint8)
        scales = torch.full((experts, rows, columns // BLOCK), 2.0**-bits / columns**0.5)
        weights += [graph.weight(name, codes), graph.weight(f"{name}.scales", scales), None]
    output = graph.op(
        "QMoE",
        *inputs[:2],
        *weights,
        domain=MICROSOFT,
        overload="",
        k=geometry.top_k,
        normalize_routing_weights=1,
        activation_type="swiglu",
        swiglu_fusion=1,
        expert_weight_bits=bits,
        block_size=BLOCK,
        accuracy_level=4,
    )
    output.dtype = FLOAT
    return output


def compare(name: str, geometry: Geometry, bits: int, threads: int, folder: Path) -> None:
    layer = random_layer(geometry, f"int{bits}")
    ours = session_of(
        folder / "ours.onnx",
        threads,
        lambda graph, inputs: graph.experts("moe", [inputs[0], *inputs[2:]], layer, geometry),
    )
    stock = session_of(
        folder / "stock.onnx", threads, partial(stock_node, geometry=geometry, bits=bits)
    )
    bandwidth = memory_bandwidth(threads)
    for tokens in (1, 8, 512):
        seconds, shares = [], []
        routings = [random_routing(geometry, tokens) for _ in range(16 if tokens < 512 else 1)]
        for session in (ours, stock):
            time.sleep(0.3)  # the other's idle threads would slow this one
            times: list[float] = []
            while sum(times) < SECONDS or len(times) < 2:
                hidden, logits, chosen, weights = routings[len(times) % len(routings)]
                arrays = (
                    each.numpy() for each in (hidden[None], logits, chosen[None], weights[None])
                )
                feed, started = dict(zip(INPUTS, arrays, strict=True)), time.perf_counter()
                session.run(None, feed)
                times.append(time.perf_counter() - started)
                if session is ours:
                    shares.append(bytes_read(layer, chosen) / times[-1] / bandwidth)
            seconds.append(statistics.median_low(times))
        case = f"{name}, {geometry.experts} experts | {bits} | {tokens}"
        timings = " | ".join(f"{1e3 * each:.1f}" for each in seconds)
        ratios = f"{seconds[1] / seconds[0]:.2f} | {statistics.median_high(shares):.0%}"
        print(f"| {case} | {timings} | {ratios} |", flush=True)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--threads", default=2)
@click.option("--most-experts", default=32, help="Fewer than a layer has, to save memory.")
def main(threads: int, most_experts: int) -> None:
    print("| layer | bits | tokens | ours, ms | QMoE, ms | ratio | of the bandwidth |")
    print("|---" * 7 + "|")
    for name, geometry in LAYERS.items():
        for bits in (4, 8):
            fewer = replace(geometry, experts=min(geometry.experts, most_experts))
            with tempfile.TemporaryDirectory() as folder:
                compare(name, fewer, bits, threads, Path(folder))


if __name__ == "__main__":
    main()
