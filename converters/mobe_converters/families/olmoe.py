"""OLMoE."""

from mobe_converters.families.declaration import Decoder, Family, Routing

OLMOE = Family(
    model_type="olmoe",
    decoder=lambda config: Decoder(
        Routing(renormalise=config.norm_topk_prob), attention_limit=config.clip_qkv
    ),
)
