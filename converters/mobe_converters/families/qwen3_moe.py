"""Qwen3-MoE."""

from mobe_converters.checkpoints.layouts import SeparateExperts
from mobe_converters.families.declaration import Decoder, Family

QWEN3_MOE = Family(
    model_type="qwen3_moe",
    block="mlp",
    router="gate",
    experts=SeparateExperts("experts.{expert}.{projection}_proj.weight"),
    decoder=lambda config: Decoder(
        expert_width=config.moe_intermediate_size,
        renormalise_routing=config.norm_topk_prob,
        sliding_window=config.sliding_window,
    ),
)
