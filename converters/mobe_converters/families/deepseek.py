"""DeepSeek-V2, DeepSeek-V3 and R1, and the families that follow V3: Kimi-K2 and GLM-4.5."""

from dataclasses import replace
from typing import Any

from mobe_converters.families.declaration import Decoder, Family, Routing


def _v2_routing(config: Any) -> Routing:
    routing = Routing(renormalise=False, scale=config.routed_scaling_factor)
    if config.topk_method == "greedy":
        return routing
    return replace(routing, groups=config.n_group, kept_groups=config.topk_group)


def _v3_routing(config: Any) -> Routing:
    return Routing(
        "sigmoid",
        renormalise=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        kept_groups=config.topk_group,
        group_leaders=2,
    )


DEEPSEEK_V2 = Family(
    model_type="deepseek_v2",
    decoder=lambda config: Decoder(_v2_routing(config), interleaved_rotary=True),
    fixed={
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
        "norm_topk_prob": (False,),
        "moe_layer_freq": (1,),
    },
)
DEEPSEEK_V3 = Family(
    model_type="deepseek_v3",
    decoder=lambda config: Decoder(_v3_routing(config), interleaved_rotary=config.rope_interleave),
    fixed={"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)},
)
KIMI_K2 = replace(
    DEEPSEEK_V3,
    model_type="kimi_k2",
    hosted=lambda settings: settings | {"model_type": DEEPSEEK_V3.model_type},
)
GLM4_MOE = Family(model_type="glm4_moe", decoder=lambda config: Decoder(_v3_routing(config)))
