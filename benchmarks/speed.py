"""Prefill and decode speed of ONNX files beside transformers on the original, interleaved."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from transformers import AutoModelForCausalLM

from mobe_converters.calibration.windows import held_out_windows
from mobe_converters.checkpoints.metadata import read_metadata
from mobe_converters.checkpoints.sources import open_source
from mobe_runtime.decoder import Decoder

# Yields once after the prompt, and once after all the steps.
Engine = Callable[[list[int], list[int]], Iterator[None]]
SPIN_DOWN_SECONDS = 1.0  # idle threads of one engine would slow the next


def run_ours(decoder: Decoder, prompt: list[int], steps: list[int]) -> Iterator[None]:
    cache = decoder.new_cache(rows=1, capacity=len(prompt) + len(steps))
    decoder.prefill(cache, prompt)
    yield
    for token in steps:
        decoder.step(cache, [token]).argmax()
    yield


@torch.inference_mode()
def run_transformers(
    model: Any, experts: str, prompt: list[int], steps: list[int]
) -> Iterator[None]:
    model.set_experts_implementation(experts)
    cache = model(torch.tensor([prompt]), use_cache=True, logits_to_keep=1).cache
    yield
    for token in steps:
        model(torch.tensor([[token]]), cache=cache, use_cache=True).logits.argmax()
    yield


def rates(engine: Engine, prompt: list[int], steps: list[int]) -> list[float]:
    time.sleep(SPIN_DOWN_SECONDS)
    start = time.perf_counter()
    prefilled, ended = (time.perf_counter() for _ in engine(prompt, steps))
    return [len(prompt) / (prefilled - start), len(steps) / (ended - prefilled)]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--original", required=True, help="A folder or a hub id.")
@click.option("--threads", default=2)
@click.option("--prompt-tokens", default=512)
@click.option("--steps", default=64)
@click.option("--rounds", default=5)
def main(
    models: tuple[Path, ...],
    original: str,
    threads: int,
    prompt_tokens: int,
    steps: int,
    rounds: int,
) -> None:
    torch.set_num_threads(threads)
    source = open_source(original)
    # Real text, the same for all: random tokens would route differently.
    text = held_out_windows(read_metadata(source), source.config.vocab_size, 2**16).flatten()
    tokens = text[torch.arange(prompt_tokens + steps) % len(text)].tolist()
    peers: dict[str, Engine] = {}
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        model = AutoModelForCausalLM.from_pretrained(source.folder, dtype=dtype)
        for experts in ("eager", "grouped_mm"):
            peers[f"transformers, {name}, {experts}"] = partial(run_transformers, model, experts)
    engines = peers | {str(path): partial(run_ours, Decoder(path, threads)) for path in models}

    samples: dict[str, list[list[float]]] = {name: [] for name in engines}
    for _ in range(1 + rounds):  # the first warms up
        for name, engine in engines.items():
            samples[name].append(rates(engine, tokens[:prompt_tokens], tokens[prompt_tokens:]))
    medians = {
        name: [statistics.median(phase) for phase in zip(*runs[1:], strict=True)]
        for name, runs in samples.items()
    }
    best = [max(medians[name][phase] for name in peers) for phase in (0, 1)]
    print(
        "| engine | prefill, tokens/s | ratio | decode, tokens/s | ratio |\n|---|---|---|---|---|"
    )
    for name, (prefill, decode) in medians.items():
        cells = f"{prefill:.0f} | {prefill / best[0]:.2f} | {decode:.1f} | {decode / best[1]:.2f}"
        print(f"| {name} | {cells} |")


if __name__ == "__main__":
    main()
