"""A layer's attention, grouped or latent, with its cache."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch

from mobe_converters.checkpoints.architecture import Architecture
from mobe_converters.checkpoints.linears import attention_linears, latent_expansion
from mobe_converters.checkpoints.names import layer_prefix
from mobe_converters.onnx_export.functions import FLOAT
from mobe_converters.onnx_export.modules import Modules
from mobe_converters.onnx_export.nodes import typed
from mobe_converters.onnx_export.rotary import Rotary
from mobe_runtime import contract

_MASKED = -1e30  # finite, so that a padding token, which may see nothing, gets no NaN


def cached_size(model: Architecture) -> int:
    """Of one head's key."""
    if latent_expansion(model, 0):
        return int(model.config.kv_lora_rank + model.config.qk_rope_head_dim)
    queries = model.shapes[f"{layer_prefix(0)}.self_attn.q_proj.weight"][0]
    return int(queries // model.config.num_attention_heads)


class Attention:
    """Collects the cache's inputs and outputs as its layers are added."""

    def __init__(
        self, modules: Modules, mask: ir.Value, positions: ir.Value, cache_type: ir.DataType
    ) -> None:
        self._modules, self._model, self._graph = modules, modules.checkpoint, modules.graph
        self._heads, self._size = self._model.config.num_attention_heads, cached_size(self._model)
        self._rotary, graph = Rotary(self._model, self._graph, positions), self._graph
        # A row's new tokens end at its last 1, so rows of one cache can differ in length.
        # CUDA's ArgMax cannot pick the last of equals, but a running sum first peaks there.
        counts = graph.op("CumSum", graph.cast(mask, FLOAT), 1)
        last = graph.op("ArgMax", counts, axis=1, keepdims=0)
        self._cache_type = cache_type
        self._extent = {
            "last": graph.cast(last, ir.DataType.INT32),
            "bias": graph.op("Where", graph.cast(mask, ir.DataType.BOOL), 0.0, _MASKED),
        }
        self.pasts: list[ir.Value] = []
        self.presents: list[ir.Value] = []

    def add(self, hidden: ir.Value, layer: int) -> ir.Value:
        kind = self._latent if latent_expansion(self._model, layer) else self._grouped
        attended = kind(hidden, layer, f"{layer_prefix(layer)}.self_attn")
        writing_back = attention_linears(self._model, layer)[-1]
        return self._modules.to_residual(self._modules.linears(attended, layer, writing_back)[0])

    def _attend(
        self,
        layer: int,
        query: ir.Value,
        cached: Mapping[str, ir.Value],
        cached_heads: int,
        **attributes: Any,
    ) -> ir.Value:
        """`cached` is the new keys, and the values if there are any."""
        module, inputs = f"{layer_prefix(layer)}.self_attn", {"query": query, **cached}
        shape: list[int | str] = ["batch", cached_heads, "past_length", self._size]
        for kind in cached:
            inputs[f"past_{kind}"] = typed(
                f"{contract.PAST}{layer}.{kind}", self._cache_type, shape
            )
            self.pasts.append(inputs[f"past_{kind}"])
        if self._modules.has(f"{module}.sinks"):
            inputs["sinks"] = self._modules.weight(f"{module}.sinks")
        attended, *presents = self._graph.attention(
            inputs | self._extent,
            num_heads=self._heads,
            kv_num_heads=cached_heads,
            scale=float(self._model.skeleton.get_submodule(module).scaling),
            local_window_size=self._model.decoder.windows(layer) or -1,
            **attributes,
        )
        for present, kind in zip(presents, cached, strict=True):
            present.name = f"{contract.PRESENT}{layer}.{kind}"
            present.shape = ir.Shape(["batch", cached_heads, "present_length", self._size])
        self.presents += presents
        return attended

    def _by_head(self, values: ir.Value, heads: int) -> ir.Value:
        return self._graph.op("Reshape", values, [0, 0, heads, -1])

    def _flat(self, values: ir.Value) -> ir.Value:
        return self._graph.op("Reshape", values, [0, 0, -1])

    def _normed(self, values: ir.Value, norm: str, heads: int) -> ir.Value:
        """A norm spans each head, or all of them at once."""
        shape = self._model.shapes.get(f"{norm}.weight")
        if shape == (self._size,):
            return self._flat(self._modules.norm(self._by_head(values, heads), norm))
        return self._modules.norm(values, norm) if shape else values

    def _grouped(self, hidden: ir.Value, layer: int, module: str) -> ir.Value:
        cached_heads = self._model.config.num_key_value_heads
        reading = attention_linears(self._model, layer)[0]
        query, key, value = self._modules.linears(hidden, layer, reading)
        query = self._normed(query, f"{module}.q_norm", self._heads)
        key = self._normed(key, f"{module}.k_norm", cached_heads)
        if (limit := self._model.decoder.attention_limit) is not None:
            bounds = float(-limit), float(limit)
            query, key, value = (self._graph.op("Clip", x, *bounds) for x in (query, key, value))
        cached = {"key": self._rotary.rotate(key, cached_heads), "value": value}
        return self._attend(layer, self._rotary.rotate(query, self._heads), cached, cached_heads)

    def _latent(self, hidden: ir.Value, layer: int, module: str) -> ir.Value:
        """Queries move into the latent space, so that the cache holds one short key a token."""
        modules, graph, heads, config = self._modules, self._graph, self._heads, self._model.config
        reading, *query_expansion, _ = attention_linears(self._model, layer)
        query, key = modules.linears(hidden, layer, reading)
        for linear in query_expansion:
            (query,) = modules.linears(
                modules.norm(query, f"{module}.q_a_layernorm"), layer, linear
            )
        rank, plain, turning = config.kv_lora_rank, config.qk_nope_head_dim, config.qk_rope_head_dim
        expansion = self._model.tensor(f"{module}.kv_b_proj.weight").view(heads, -1, rank)

        latent, turned = graph.many(2, "Split", key, [rank, turning], axis=-1)
        latent = modules.norm(latent, f"{module}.kv_a_layernorm")
        key = graph.op("Concat", latent, self._rotary.rotate(turned, 1), axis=-1)
        query, turned = graph.many(
            2, "Split", self._by_head(query, heads), [plain, turning], axis=-1
        )
        query = self._each_head(self._flat(query), f"{module}.keys", expansion[:, :plain].mT)
        turned = self._rotary.rotate(self._flat(turned), heads)
        query = graph.op("Concat", *(self._by_head(x, heads) for x in (query, turned)), axis=-1)
        attended = self._attend(layer, self._flat(query), {"key": key}, 1, value_size=rank)
        return self._each_head(attended, f"{module}.values", expansion[:, plain:])

    def _each_head(self, values: ir.Value, name: str, matrices: torch.Tensor) -> ir.Value:
        matrix = self._graph.matrix(name, self._modules.packer.heads(matrices))
        return self._graph.linear(values, matrix, matrices.shape[1], heads=self._heads)
