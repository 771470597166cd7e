"""IBM Granite MoE."""

from mobe_converters.checkpoints.layouts import GRANITE_EXPERTS
from mobe_converters.families.declaration import Decoder, Family, renaming

GRANITE_MOE = Family(
    model_type="granitemoe",
    block="block_sparse_moe",
    router="router",
    experts=GRANITE_EXPERTS,
    published_name=renaming({"router.weight": "router.layer.weight"}),
    decoder=lambda config: Decoder(
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    ),
)
