"""Drives an ONNX file as a stranger's program would, and compares it with transformers."""

from functools import partial

import numpy as np
import onnxruntime
import torch

import mobe_runtime

LOGIT_TOLERANCE = 1e-4  # of the logits' range
CACHE_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def open_session(path, library=True, threads=0):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    if library:
        options.register_custom_ops_library(mobe_runtime.library_path())
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def run_in_pieces(session, ids, mask, pieces, **inputs):
    """Logits of every position, fed in pieces of these lengths with a growing cache."""
    past = {
        value.name: np.zeros((len(ids), value.shape[1], 0, value.shape[3]), CACHE_TYPES[value.type])
        for value in session.get_inputs()
        if value.name.startswith("past_key_values.")
    }
    names = ["logits", *(name.replace("past_key_values", "present") for name in past)]
    positions = np.maximum(mask.cumsum(1) - 1, 0)
    results, start = [], 0
    for end in np.cumsum(pieces):
        feed = {
            "input_ids": ids[:, start:end],
            "attention_mask": mask[:, :end],
            "position_ids": positions[:, start:end],
        }
        logits, *present = session.run(names, feed | past | inputs)
        past, start = dict(zip(past, present, strict=True)), end
        results.append(logits)
    return np.concatenate(results, axis=1)


def assert_close(actual, expected):
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= LOGIT_TOLERANCE * np.ptp(expected)


def assert_matches(session, model, length=24, **inputs):
    """Prefill, chunks, cached steps, and a left-padded batch against each row run alone."""
    ids = np.random.default_rng(0).integers(1, model.config.vocab_size, (3, length))
    expected = model(torch.from_numpy(ids)).logits
    mask, run = np.ones_like(ids), partial(run_in_pieces, session, **inputs)
    assert_close(run(ids, mask, [length]), expected)
    assert_close(run(ids[:1], mask[:1], [5, length - 8, 1, 1, 1]), expected[:1])

    paddings = [0, 5, length - 5]
    for row, padding in enumerate(paddings):
        mask[row, :padding] = 0
    padded = run(ids, mask, [length - 4, 1, 1, 1, 1])
    assert np.isfinite(padded).all()
    for row, padding in enumerate(paddings):
        alone = model(torch.from_numpy(ids[row : row + 1, padding:])).logits[0]
        assert_close(padded[row, padding:], alone)
