"""Speed and memory of ONNX files beside llama.cpp on GGUF files, in turns."""

import json
import os
import statistics
import subprocess
from collections import defaultdict
from itertools import product
from pathlib import Path

import click
import numpy as np
import onnx

import mobe_export
from bandwidth import memory_bandwidth
from mobe_converters.calibration.windows import held_out_windows
from mobe_converters.evaluation.runs import TappedModel
from mobe_converters.onnx_export.stages import whole_model
from mobe_runtime import contract

CASES = ((64, 1), (64, 8), (512, 1), (4096, 1))  # prompt tokens and sequences
Result = tuple[float, float, float]  # prefill and decode speeds, and peak MB
Engine = tuple[Path, str]  # a model, and llama.cpp's setting for a GGUF one
# Flash attention speeds its prefill, and slows its decoding.
llama_settings = click.option(
    "--llama-setting", "settings", multiple=True, default=["-fa on", "-fa off"], help="Repeatable."
)


def engines(
    models: tuple[Path, ...], settings: tuple[str, ...]
) -> tuple[list[Engine], list[Engine]]:
    """llama.cpp's, and ours."""
    peers = [(model, each) for model in models if model.suffix == ".gguf" for each in settings]
    return peers, [(model, "") for model in models if model.suffix != ".gguf"]


def run_llama(
    program: Path,
    model: Path,
    prompt: int,
    batch: int,
    steps: int,
    threads: int,
    extra: str,
) -> Result:
    counts = {
        "-npp": prompt,
        "-ntg": steps,
        "-npl": batch,
        "-c": batch * (prompt + steps + 256),
        "-t": threads,
        "-tb": threads,
    }
    options = [str(part) for pair in counts.items() for part in pair]
    command = [str(program), "-m", str(model), *options, "--output-format", "jsonl", *extra.split()]
    measured = ["/usr/bin/time", "-f", "%M", *command]
    result = subprocess.run(measured, capture_output=True, text=True, check=True)
    row = json.loads(next(line for line in result.stdout.splitlines() if line.startswith("{")))
    return row["speed_pp"], row["speed_tg"], int(result.stderr.split()[-1]) * 1024 / 1e6


def run_ours(model: Path, prompt: int, batch: int, steps: int, threads: int) -> Result:
    (timing,) = mobe_export.bench(
        model, prompt_tokens=(prompt,), batch=(batch,), threads=(threads,), steps=steps, rounds=1
    ).timings
    return timing.prefill_speed, timing.decode_speed, timing.peak_bytes / 1e6


def step_bytes(path: Path) -> tuple[float, int]:
    """That one sequence's step must read: of the weights, and of the cache for each past token."""
    tapped, graph = TappedModel(path), whole_model(path).graph
    decoder = tapped.decoder
    run = tapped.run(held_out_windows(decoder.metadata, decoder.vocabulary, 512)[:1, :64])
    for _ in run.logits():
        pass
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    sizes = {
        name: onnx.external_data_helper.ExternalDataInfo(each).length or 0
        for name, each in tensors.items()
    }
    shares: dict[str, float] = {}
    layers = {tap: layer for layer, tap in tapped.taps.items()}
    for node in graph.node:
        if node.op_type == contract.EXPERTS_OP:
            inputs = dict(zip(contract.EXPERTS_INPUTS, node.input, strict=False))
            layer = layers[inputs["experts"]]
            chosen = run.routing[layer].numpy()
            for role, name in inputs.items():
                shares[name] = chosen.shape[1] / tapped.experts[layer]
                if name and "_pool_" in role:
                    usage = tensors[inputs[f"{role.partition('_')[0]}_usage"]]
                    index = onnx.numpy_helper.to_array(usage, os.fspath(path.parent))
                    used = statistics.mean(len(np.unique(index[row])) for row in chosen)
                    shares[name] = used / len(np.unique(index)) if index.dtype == np.int32 else 1
        elif node.op_type != contract.LOOKUP_OP:
            shares |= dict.fromkeys(node.input, 1)
    cache = decoder.new_cache(1, 1).buffers[0].values.values()
    weights = sum(size * shares.get(name, 0) for name, size in sizes.items())
    return weights, sum(buffer.nbytes for buffer in cache)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("program", type=click.Path(exists=True, path_type=Path))
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@llama_settings
@click.option("--threads", default=2)
@click.option("--steps", default=32)
@click.option("--rounds", default=3)
def main(
    program: Path,
    models: tuple[Path, ...],
    settings: tuple[str, ...],
    threads: int,
    steps: int,
    rounds: int,
) -> None:
    """PROGRAM is llama-batched-bench. Ratios are to the best of the GGUF files and settings."""
    peers, ours = engines(models, settings)
    samples: dict[tuple[tuple[int, int], Engine], list[Result]] = defaultdict(list)
    for case, (model, setting) in product(CASES * rounds, peers + ours):
        samples[case, (model, setting)].append(
            run_llama(program, model, *case, steps, threads, setting)
            if model.suffix == ".gguf"
            else run_ours(model, *case, steps, threads)
        )
    medians = {key: np.median(results, 0) for key, results in samples.items()}
    read = {model: step_bytes(model) for model, _ in ours}
    bandwidth = memory_bandwidth(threads)
    print(f"Memory is read at {bandwidth / 1e9:.1f} GB a second.\n")
    print("| prompt | sequences | model | prefill /s | ratio | decode /s | ratio ", end="")
    print("| of the bandwidth | peak MB | ratio |")
    print("|---" * 10 + "|")
    for ((prompt, batch), (model, setting)), (prefill, decode, peak) in medians.items():
        theirs = np.array([medians[(prompt, batch), each] for each in peers])
        share = ""
        if model in read and batch == 1:
            share = f"{(read[model][0] + prompt * read[model][1]) * decode / bandwidth:.0%}"
        speeds = (
            f"{prefill:.0f} | {prefill / theirs[:, 0].max():.2f} | "
            f"{decode:.1f} | {decode / theirs[:, 1].max():.2f}"
        )
        memory = f"{peak:.0f} | {peak / theirs[:, 2].min():.2f}"
        print(f"| {prompt} | {batch} | {model.stem} {setting} | {speeds} | {share} | {memory} |")


if __name__ == "__main__":
    main()
