"""Mixtral, and Phi-3.5-MoE, which has its names."""

from typing import Any

from mobe_converters.checkpoints.layouts import NUMBERED_EXPERTS
from mobe_converters.families.declaration import Decoder, Family, Routing, renaming

_BLOCK = {".mlp.": ".block_sparse_moe."}


def _phi_decoder(config: Any) -> Decoder:
    rotary, scales = config.rope_parameters, None
    if rotary["rope_type"] == "longrope":
        scales = rotary["short_mscale"], rotary["long_mscale"]
    elif rotary["rope_type"] != "default":
        raise ValueError(f"the rope type {rotary['rope_type']!r} is not this family's.")
    return Decoder(
        Routing("margin", renormalise=False, margin=2 * config.router_jitter_noise),
        windows=lambda _: config.sliding_window,
        rotary_scales=scales,
    )


def _follow_length(model: Any) -> None:
    """transformers works out the frequencies for a long text, and then uses the short ones."""
    rotary = model.model.rotary_emb
    rotary.rope_init_fn = lambda _: (rotary.inv_freq, rotary.attention_scaling)


MIXTRAL = Family(
    model_type="mixtral",
    experts=NUMBERED_EXPERTS,
    published_name=renaming(_BLOCK),
    decoder=lambda config: Decoder(windows=lambda _: config.sliding_window),
)
PHI_MOE = Family(
    model_type="phimoe",
    router="router",
    experts=NUMBERED_EXPERTS,
    published_name=renaming(_BLOCK | {".router.": ".gate."}),
    decoder=_phi_decoder,
    fixed={"num_experts_per_tok": (2,)},
    adapt=_follow_length,
)
