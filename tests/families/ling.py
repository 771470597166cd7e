"""Ling, plainly and from its published tensors, since transformers lacks it."""

from types import SimpleNamespace

import torch
from torch.nn import functional


def random_weights(settings):
    config = SimpleNamespace(**settings)
    size, width = config.hidden_size, config.moe_intermediate_size
    cached = size // config.num_attention_heads * config.num_key_value_heads
    layer = {
        "input_layernorm": [size],
        "post_attention_layernorm": [size],
        "attention.query_key_value": [size + 2 * cached, size],
        "attention.dense": [size, size],
        "mlp.gate": [config.num_experts, size],
    }
    widths = {f"experts.{expert}": width for expert in range(config.num_experts)}
    for module, each in (widths | {"shared_experts": config.num_shared_experts * width}).items():
        layer |= {f"mlp.{module}.{name}_proj": [each, size] for name in ("gate", "up")}
        layer[f"mlp.{module}.down_proj"] = [size, each]
    shapes = dict.fromkeys(("model.word_embeddings", "lm_head"), (config.vocab_size, size))
    shapes["model.norm"] = [size]
    for number in range(config.num_hidden_layers):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    return {f"{k}.weight": 0.1 * torch.randn(v) + (len(v) == 1) for k, v in shapes.items()}


class Ling:
    def __init__(self, settings, tensors):
        self.config = SimpleNamespace(**settings)
        self._weights = {k.removesuffix(".weight"): v.float() for k, v in tensors.items()}

    def _norm(self, x, name):
        return functional.rms_norm(x, x.shape[-1:], self._weights[name], self.config.rms_norm_eps)

    def _linear(self, x, name):
        return x @ self._weights[name].T

    def _rotated(self, x):
        length, size = x.shape[-2:]
        speeds = self.config.rope_theta ** -(torch.arange(0, size, 2) / size)
        angles = torch.arange(length)[:, None] * speeds
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag], -1)

    def _attention(self, x, name):
        heads, cached = self.config.num_attention_heads, self.config.num_key_value_heads
        joined = self._linear(x, f"{name}.query_key_value").unflatten(-1, (heads + 2 * cached, -1))
        query, key, value = joined.transpose(1, 2).split([heads, cached, cached], 1)
        attended = functional.scaled_dot_product_attention(
            self._rotated(query), self._rotated(key), value, is_causal=True, enable_gqa=True
        )
        return self._linear(attended.transpose(1, 2).flatten(2), f"{name}.dense")

    def _expert(self, x, name):
        gate, up = (self._linear(x, f"{name}.{each}_proj") for each in ("gate", "up"))
        return self._linear(functional.silu(gate) * up, f"{name}.down_proj")

    def _experts(self, x, name):
        scores = self._linear(x, f"{name}.gate").softmax(-1)
        least = scores.topk(self.config.num_experts_per_tok).values[..., -1:]
        shares = functional.normalize(scores * (scores >= least), p=1, dim=-1).split(1, -1)
        routed = (share * self._expert(x, f"{name}.experts.{i}") for i, share in enumerate(shares))
        return sum(routed) + self._expert(x, f"{name}.shared_experts")

    def __call__(self, ids):
        x = self._weights["model.word_embeddings"][ids]
        for number in range(self.config.num_hidden_layers):
            layer = f"model.layers.{number}"
            x = x + self._attention(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.attention")
            normed = self._norm(x, f"{layer}.post_attention_layernorm")
            x = x + self._experts(normed, f"{layer}.mlp")
        return SimpleNamespace(logits=self._linear(self._norm(x, "model.norm"), "lm_head"))
