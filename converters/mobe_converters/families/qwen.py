"""Qwen2-MoE, which Qwen1.5-MoE is too, and Qwen3-MoE."""

from mobe_converters.families.declaration import Decoder, Family, Routing, windows_by_type

QWEN2_MOE = Family(
    model_type="qwen2_moe",
    decoder=lambda config: Decoder(
        Routing(renormalise=config.norm_topk_prob), windows=windows_by_type(config)
    ),
)
QWEN3_MOE = Family(
    model_type="qwen3_moe",
    decoder=lambda config: Decoder(
        Routing(renormalise=config.norm_topk_prob), windows=lambda _: config.sliding_window
    ),
)
