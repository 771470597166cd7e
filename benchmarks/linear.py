"""Our MoBELinear beside ONNX Runtime's MatMulNBits, both with 8-bit weights, interleaved."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from onnxruntime.quantization.matmul_nbits_quantizer import (
    DefaultWeightOnlyQuantConfig,
    MatMulNBitsQuantizer,
)

from mobe_converters.onnx_export.graph import ModelGraph
from mobe_converters.onnx_export.nodes import typed
from mobe_converters.onnx_export.packing import pack
from mobe_converters.quantising.grid import GROUP_SIZE
from mobe_runtime import library_path

SIZE = 1024
MATRICES = 128  # more bytes than a cache holds
INT8_ACTIVATIONS = 4
SPIN_DOWN_SECONDS = 0.3
Layer = Callable[[ModelGraph, ir.Value, str, torch.Tensor], ir.Value]


def ours(graph: ModelGraph, hidden: ir.Value, name: str, weight: torch.Tensor) -> ir.Value:
    return graph.linear(hidden, graph.matrix(name, pack(weight, "int8")), SIZE)


def plain(graph: ModelGraph, hidden: ir.Value, name: str, weight: torch.Tensor) -> ir.Value:
    return graph.op("MatMul", hidden, graph.weight(name, weight.mT))


def write_chain(path: Path, layer: Layer) -> Path:
    torch.manual_seed(0)
    hidden = first = typed("hidden", ir.DataType.FLOAT, [1, None, SIZE])
    with path.with_suffix(".data").open("wb") as data:
        graph = ModelGraph(data)
        for number in range(MATRICES):
            hidden = layer(graph, hidden, f"matrix{number}", torch.randn(SIZE, SIZE) / SIZE**0.5)
    hidden.dtype = ir.DataType.FLOAT
    path.write_bytes(ir.to_proto(graph.model([first], [hidden], {})).SerializeToString())
    return path


def quantised_by_onnxruntime(path: Path) -> Path:
    config = DefaultWeightOnlyQuantConfig(
        GROUP_SIZE, is_symmetric=True, accuracy_level=INT8_ACTIVATIONS, bits=8
    )
    quantiser = MatMulNBitsQuantizer(str(path), algo_config=config)
    quantiser.process()
    result = path.with_stem("stock")
    quantiser.model.save_model_to_file(str(result), use_external_data_format=True)
    return result


def milliseconds(session: onnxruntime.InferenceSession, tokens: int) -> float:
    hidden = np.random.default_rng(0).standard_normal((1, tokens, SIZE), np.float32)
    repeats = max(2, 32 // tokens)
    time.sleep(SPIN_DOWN_SECONDS)
    start = time.perf_counter()
    for _ in range(repeats):
        session.run(None, {"hidden": hidden})
    return 1000 * (time.perf_counter() - start) / repeats


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--threads", default=2)
@click.option("--rounds", default=5)
def main(threads: int, rounds: int) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.register_custom_ops_library(library_path())
    with tempfile.TemporaryDirectory() as folder:
        paths = [
            write_chain(Path(folder, "ours.onnx"), ours),
            quantised_by_onnxruntime(write_chain(Path(folder, "plain.onnx"), plain)),
        ]
        sessions = [
            onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]) for path in paths
        ]
        print("| tokens | MoBELinear, ms | MatMulNBits, ms | ratio |\n|---|---|---|---|")
        for tokens in (1, 8, 512):
            runs = [
                [milliseconds(session, tokens) for session in sessions] for _ in range(1 + rounds)
            ]
            own, stock = map(statistics.median, zip(*runs[1:], strict=True))
            print(f"| {tokens} | {own:.1f} | {stock:.1f} | {stock / own:.2f} |")


if __name__ == "__main__":
    main()
