import io
import random

import numpy as np
import onnx_ir as ir
import pytest
import torch

from mobe_converters.onnx_export.graph import ModelGraph
from mobe_converters.onnx_export.nodes import typed
from mobe_runtime.contract import ATTENTION_INPUTS
from tests.kernels.nodes import relative_error
from tests.parity import open_session

SCALE = 0.7


def attention_session(heads, cached_heads, window=-1, names=ATTENTION_INPUTS, latent=0, **options):
    ranks = dict(zip(ATTENTION_INPUTS, (3, 3, 3, 4, 4, 1, 2, 1), strict=True))
    inputs = {
        name: typed(name, ir.DataType["INT32" if name == "last" else "FLOAT"], [None] * ranks[name])
        for name in names
    }
    graph = ModelGraph(io.BytesIO())
    sizes = {"num_heads": heads, "kv_num_heads": cached_heads, "local_window_size": window}
    sizes |= {"value_size": latent} if latent else {}
    outputs = graph.attention(inputs, scale=SCALE, **sizes)
    model = ir.to_proto(graph.model([*inputs.values()], outputs, {}))
    return open_session(model.SerializeToString(), **options)


def random_feed(heads, cached_heads, size, length, pasts):
    rows, longest = len(pasts), max(pasts)
    bias = torch.where(torch.rand(rows, longest + length) < 0.2, -1e30, 0.0)
    for row, past in enumerate(pasts):
        bias[row, past : past + length] = 0
    values = [
        *(torch.randn(rows, length, count * size) for count in (heads, cached_heads, cached_heads)),
        *torch.randn(2, rows, cached_heads, longest, size),
        torch.tensor(pasts, dtype=torch.int32) + length - 1,
        bias,
        3 * torch.randn(heads),
    ]
    return {name: value.numpy() for name, value in zip(ATTENTION_INPUTS, values, strict=True)}


def reference(feed, row, past, window):
    """One row by torch in fp64: the attended values, and all its keys and values."""
    own = {k: torch.tensor(v if k == "sinks" else v[row]).double() for k, v in feed.items()}
    own = {"value": own["key"], "past_value": own["past_key"]} | own
    size = own["past_key"].shape[-1]
    query, key, value = (
        own[name].unflatten(-1, (-1, size)).transpose(0, 1) for name in ATTENTION_INPUTS[:3]
    )
    keys = torch.cat([own["past_key"][:, :past], key], 1)
    values = torch.cat([own["past_value"][:, :past], value], 1)
    positions = torch.arange(keys.shape[1])
    distance = positions[past:, None] - positions
    seen = (distance >= 0) & (own["bias"][: len(positions)] == 0)
    if window > 0:
        seen &= distance < window
    group = len(query) // len(keys)
    scores = (SCALE * query @ keys.repeat_interleave(group, 0).mT).masked_fill(~seen, -torch.inf)
    sinks = own.get("sinks", torch.tensor([-torch.inf]))[:, None, None].expand(*query.shape[:2], 1)
    shares = torch.cat([scores, sinks], 2).softmax(2)[..., :-1]
    attended = shares @ values.repeat_interleave(group, 0)
    return attended.transpose(0, 1).numpy(), keys.numpy(), values.numpy()


def check_random_shapes(rows, **options):
    shapes = random.Random(0)
    for _ in range(40):
        cached_heads, size = shapes.randint(1, 3), shapes.choice([8, 24, 64])
        heads, window = cached_heads * shapes.choice([1, 2, 3, 8]), shapes.choice([-1, -1, 1, 110])
        length = shapes.choice([1, 1, 2, 17, 230])
        pasts = [shapes.choice([0, 1, 95, 96, 300]) for _ in range(rows)]
        feed, latent = random_feed(heads, cached_heads, size, length, pasts), 0
        if shapes.random() < 0.6:
            del feed["sinks"]
        if shapes.random() < 0.3:
            latent = shapes.randint(1, size)
            del feed["value"], feed["past_value"]
        session = attention_session(heads, cached_heads, window, feed, latent, **options)
        attended, *presents = session.run(None, feed)
        for row, past in enumerate(pasts):
            expected, *caches = reference(feed, row, past, window)
            expected = expected[..., : latent or size].reshape(length, -1)
            assert relative_error(attended[row], expected) < 5e-6, (heads, size, length, pasts)
            for present, cache in zip(presents, caches[: 1 if latent else 2], strict=True):
                np.testing.assert_array_equal(present[row, :, : past + length], cache)


def test_rows_of_different_lengths_equal_torch(instruction_set):
    check_random_shapes(rows=3)


def test_the_function_body_equals_torch():
    check_random_shapes(rows=1, library=False)


@pytest.mark.parametrize("name", ATTENTION_INPUTS)
def test_any_input_cut_along_any_axis_is_refused(name):
    session, feed = attention_session(4, 2), random_feed(4, 2, 8, 3, [5, 2])
    for axis in range(feed[name].ndim):
        with pytest.raises(Exception, match="MoBEAttention: "):
            session.run(None, feed | {name: np.delete(feed[name], 0, axis)})


@pytest.mark.parametrize("last", [-(2**31), 1, 8, 2**31 - 1])
def test_a_row_that_would_leave_the_cache_is_refused(last):
    feed = random_feed(4, 2, 8, 3, [5]) | {"last": np.array([last], np.int32)}
    with pytest.raises(Exception, match="check attention_mask"):
        attention_session(4, 2).run(None, feed)
