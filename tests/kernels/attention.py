"""A model of one attention node, with random inputs and a plain reference."""

import io

import numpy as np
import onnx_ir as ir
import torch

from mobe_converters.onnx_export.graph import ModelGraph
from mobe_converters.onnx_export.nodes import typed
from mobe_runtime.contract import ATTENTION_INPUTS
from tests.kernels.nodes import relative_error

SCALE = 0.7


def attention_model(heads, cached_heads, window, feed, latent=0):
    inputs = {
        k: typed(k, ir.DataType.from_numpy(v.dtype), [None] * v.ndim) for k, v in feed.items()
    }
    graph = ModelGraph(io.BytesIO())
    sizes = {"num_heads": heads, "kv_num_heads": cached_heads, "local_window_size": window}
    sizes |= {"value_size": latent} if latent else {}
    outputs = graph.attention(inputs, scale=SCALE, **sizes)
    return ir.to_proto(graph.model([*inputs.values()], outputs, {}))


def random_feed(heads, cached_heads, size, length, pasts, cache=np.float32):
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
    feed = {name: value.numpy() for name, value in zip(ATTENTION_INPUTS, values, strict=True)}
    return feed | {name: feed[name].astype(cache) for name in ("past_key", "past_value")}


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


def assert_right(outputs, feed, pasts, window, latent, tolerance):
    (attended, *presents), (_, length, _), size = (
        outputs,
        feed["query"].shape,
        feed["past_key"].shape[-1],
    )
    for row, past in enumerate(pasts):
        expected, *caches = reference(feed, row, past, window)
        expected = expected[..., : latent or size].reshape(length, -1)
        assert relative_error(attended[row], expected) < tolerance
        for present, cache in zip(presents, caches[: 1 if latent else 2], strict=True):
            rounded = cache.astype(feed["past_key"].dtype)
            np.testing.assert_array_equal(present[row, :, : past + length], rounded)
