"""Times one model. As a program, it reads `measure`'s arguments and prints its result, in JSON."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mobe_runtime.errors import MobeError
from mobe_runtime.model import load

_PEAK_UNIT = 1 if sys.platform == "darwin" else 1024


@contextmanager
def _timed(seconds: list[float]) -> Iterator[None]:
    started = time.perf_counter()
    yield
    seconds.append(time.perf_counter() - started)


def measure(
    path: str,
    device: str,
    text: str,
    *,
    prompt_tokens: int,
    batch: int,
    threads: int | None,
    steps: int,
    rounds: int,
) -> dict[str, Any]:
    """Each sequence is its own stretch of `text`: random tokens would route differently."""
    loading, prefills, decodes = list[float](), list[float](), list[float]()
    with _timed(loading):
        model = load(path, threads, device)
    decoder, length = model.decoder, prompt_tokens + steps
    if length > (context := decoder.metadata.context_length):
        raise MobeError(f"--prompt-tokens and --steps exceed the model's context of {context:,}.")
    cache = decoder.new_cache(batch, length)
    tokens = np.resize(model.codec.encode(text), (batch, length))
    for row in [0] * rounds + [*range(batch)]:
        cache.lengths[row] = 0
        with _timed(prefills):
            decoder.prefill(cache, tokens[row, :prompt_tokens].tolist(), row).argmax()
    for _ in range(rounds):
        cache.lengths[:] = prompt_tokens
        with _timed(decodes):
            for step in tokens[:, prompt_tokens:].T:
                decoder.step(cache, step.tolist()).argmax(1)
    return {
        "load_seconds": loading[0],
        "first_token_seconds": prefills[0],
        "prefill_speed": prompt_tokens / statistics.median(prefills[1:]),
        "decode_speed": batch * steps / statistics.median(decodes),
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _PEAK_UNIT,
    }


if __name__ == "__main__":
    try:
        json.dump(measure(**json.load(sys.stdin)), sys.stdout)
    except MobeError as error:
        sys.exit(str(error))
