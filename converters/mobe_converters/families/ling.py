"""Ling. transformers lacks it, so it runs as a Qwen2-MoE whose shared expert has no gate."""

from typing import Any

import torch
from torch import nn

from mobe_converters.families.declaration import Family, Settings, renaming
from mobe_converters.families.qwen import QWEN2_MOE


class _OpenGate(nn.Module):
    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden.new_full((), torch.inf)


def _as_qwen(settings: Settings) -> Settings:
    shared = settings["num_shared_experts"] * settings["moe_intermediate_size"]
    defaults = {"norm_topk_prob": True, "rms_norm_eps": 1e-5}
    hosted = {
        "model_type": QWEN2_MOE.model_type,
        "shared_expert_intermediate_size": shared,
        "mlp_only_layers": list(range(settings.get("first_k_dense_replace", 0))),
        "qkv_bias": settings.get("use_qkv_bias", False),
    }
    return defaults | settings | hosted


def _open_gates(model: Any) -> None:
    for layer in model.model.layers:
        if hasattr(layer.mlp, "shared_expert_gate"):
            layer.mlp.shared_expert_gate = _OpenGate()


LING = Family(
    model_type="bailing_moe",
    decoder=QWEN2_MOE.decoder,
    published_name=renaming(
        {f"self_attn.{name}_proj": "attention.query_key_value" for name in "qkv"}
        | {
            "self_attn.o_proj": "attention.dense",
            "embed_tokens": "word_embeddings",
            ".shared_expert.": ".shared_experts.",
        }
    ),
    fixed=dict.fromkeys(("use_bias", "norm_head", "norm_softmax", "use_sliding_window"), (False,)),
    hosted=_as_qwen,
    adapt=_open_gates,
)
