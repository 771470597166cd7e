import random

import numpy as np
import pytest

from mobe_runtime.contract import ATTENTION_INPUTS
from tests.kernels import hosts
from tests.kernels.attention import assert_right, attention_model, random_feed
from tests.kernels.hosts import node_session


def check_random_shapes(rows, **options):
    shapes = random.Random(0)
    for _ in range(16 if hosts.harness else 40):
        cached_heads, size = shapes.randint(1, 3), shapes.choice([8, 24, 64, 136])
        heads, window = cached_heads * shapes.choice([1, 2, 3, 8]), shapes.choice([-1, -1, 1, 110])
        length = shapes.choice([1, 1, 2, 5] if hosts.harness else [1, 1, 2, 17, 230])
        pasts = [shapes.choice([0, 1, 95, 96, 300]) for _ in range(rows)]
        cache, tolerance = shapes.choice([(np.float32, 5e-6), (np.float16, 2e-3)])
        feed, latent = random_feed(heads, cached_heads, size, length, pasts, cache), 0
        if shapes.random() < 0.6:
            del feed["sinks"]
        if shapes.random() < 0.3:
            latent = shapes.randint(1, size)
            del feed["value"], feed["past_value"]
        session = node_session(
            attention_model(heads, cached_heads, window, feed, latent), **options
        )
        assert_right(session.run(None, feed), feed, pasts, window, latent, tolerance)


def test_rows_of_different_lengths_equal_torch(instruction_set):
    check_random_shapes(rows=3)


def test_the_function_body_equals_torch():
    check_random_shapes(rows=1, library=False)


@pytest.mark.parametrize("name", ATTENTION_INPUTS)
def test_any_input_cut_along_any_axis_is_refused(name):
    feed = random_feed(4, 2, 8, 3, [5, 2])
    session = node_session(attention_model(4, 2, -1, feed))
    for axis in range(feed[name].ndim):
        with pytest.raises(Exception, match="MoBEAttention: "):
            session.run(None, feed | {name: np.delete(feed[name], 0, axis)})


@pytest.mark.parametrize("last", [-(2**31), 1, 8, 2**31 - 1])
def test_a_row_that_would_leave_the_cache_is_refused(last):
    feed = random_feed(4, 2, 8, 3, [5]) | {"last": np.array([last], np.int32)}
    with pytest.raises(Exception, match="check attention_mask"):
        node_session(attention_model(4, 2, -1, feed)).run(None, feed)


def test_an_fp16_cache_rounds_as_numpy_does_and_never_overflows(instruction_set):
    feed = random_feed(1, 1, 64, 64, [0], np.float16)
    feed["key"] *= 10 ** np.linspace(-9, 6, 64, dtype=np.float32)
    keys = node_session(attention_model(1, 1, -1, feed)).run(None, feed)[1]
    np.testing.assert_array_equal(keys[0], feed["key"].clip(-65504, 65504).astype(np.float16))
