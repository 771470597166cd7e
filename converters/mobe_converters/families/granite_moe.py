"""IBM Granite MoE."""

from mobe_converters.checkpoints.layouts import FusedExperts
from mobe_converters.families.declaration import Decoder, Family

GRANITE_MOE = Family(
    model_type="granitemoe",
    block="block_sparse_moe",
    router="router",
    experts=FusedExperts(gate_up="input_linear.weight", down="output_linear.weight"),
    published_names={"router.weight": "router.layer.weight"},
    decoder=lambda config: Decoder(
        expert_width=config.intermediate_size,
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    ),
)
