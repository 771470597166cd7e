"""Decodes in a process with no torch, whose own CUDA libraries would hide the stand-in's."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import mobe_runtime

STEPS = 6


def decoded(decoder, rows=2):
    cache = decoder.new_cache(rows, 20)
    for row in range(rows):
        decoder.prefill(cache, [5, 6, 7][row:], row)
    return np.array([decoder.step(cache, [9 + step] * rows) for step in range(STEPS)])


@cache
def _libraries():
    from tests.cuda.stand_in import load_libraries

    with tempfile.TemporaryDirectory() as folder:
        return load_libraries(Path(folder))


def events_of_decoding(path, caches):
    from tests.cuda.stand_in import StandIn

    with pytest.MonkeyPatch.context() as monkeypatch:
        driver = StandIn(_libraries(), monkeypatch)
        driver.interprets = False
        try:
            decoder = mobe_runtime.load(path, device="cuda").decoder
            for _ in range(caches):
                decoded(decoder)
        finally:
            driver.close()
    return driver.events
