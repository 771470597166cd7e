"""The options of each family's published config.json, at a small size."""

from dataclasses import dataclass, field

from tests import tiny
from tests.families import encoders

SMALL = tiny.COMMON | {"tie_word_embeddings": False, "torch_dtype": "bfloat16"}
# Tests run 24 tokens, which is beyond this context and every window below.
YARN = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 16}
LATENT = {
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "num_key_value_heads": 4,
    "kv_lora_rank": 136,  # with the rotary part, a block of FP8 and a bit
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "intermediate_size": 160,
    "moe_intermediate_size": 64,
    "moe_layer_freq": 1,
    "n_routed_experts": 12,
    "rope_theta": 10000,
}
DEEPSEEK_V2 = LATENT | {
    "model_type": "deepseek_v2",
    "q_lora_rank": None,
    "n_shared_experts": 2,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "greedy",
    "scoring_func": "softmax",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
    "rope_scaling": YARN | {"beta_fast": 32, "mscale": 0.707, "mscale_all_dim": 0.707},
}
DEEPSEEK_V3 = LATENT | {
    "model_type": "deepseek_v3",
    "q_lora_rank": 56,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
    "rope_scaling": YARN | {"beta_fast": 32, "mscale": 1.0, "mscale_all_dim": 1.0},
}
KIMI_K2 = DEEPSEEK_V3 | {
    "model_type": "kimi_k2",
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "num_nextn_predict_layers": 0,
    "rope_scaling": DEEPSEEK_V3["rope_scaling"] | {"beta_fast": 1.0, "beta_slow": 1.0},
}
GLM = {
    "model_type": "glm4_moe",
    "attention_bias": True,
    "head_dim": 32,
    "partial_rotary_factor": 0.5,
    "intermediate_size": 72,
    "moe_intermediate_size": 40,
    "n_routed_experts": 10,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "num_nextn_predict_layers": 1,
    "use_qk_norm": False,
    "rope_scaling": None,
    "rope_theta": 1000000,
}
GPT_OSS = {
    "model_type": "gpt_oss",
    "attention_bias": True,
    "head_dim": 16,
    "intermediate_size": 96,  # square, as published
    "num_local_experts": 16,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 7,
    "swiglu_limit": 1.5,  # which these small weights reach
    "rope_scaling": {"rope_type": "yarn", "truncate": False}
    | {"factor": 8.0, "original_max_position_embeddings": 16},
    "rope_theta": 150000,
}
LING = {
    "model_type": "bailing_moe",
    "intermediate_size": 40,
    "moe_intermediate_size": 40,
    "num_experts": 10,
    "num_shared_experts": 2,
    "first_k_dense_replace": 0,
    "norm_topk_prob": True,
    "norm_head": False,
    "use_bias": False,
    "use_qkv_bias": False,
    "rms_norm_eps": 1e-6,
    "rope_scaling": None,
    "rope_theta": 600000,
}
MIXTRAL = {
    "model_type": "mixtral",
    "intermediate_size": 232,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "sliding_window": None,
    "rope_theta": 1e6,
}
LONG_ROPE = {
    "type": "longrope",
    "short_factor": [1 + step / 10 for step in range(12)],
    "long_factor": [1.5 + step for step in range(12)],
    "short_mscale": 1.1,
    "long_mscale": 1.24,
}


def phi(original_context):
    context = {"original_max_position_embeddings": original_context}
    return (
        MIXTRAL
        | context
        | {
            "model_type": "phimoe",
            "intermediate_size": 152,
            "attention_bias": True,
            "lm_head_bias": True,
            "input_jitter_noise": 0.01,
            "router_jitter_noise": 0.2,  # so that several experts fall within the margin
            "sliding_window": 9,
            "rope_scaling": LONG_ROPE | context,
            "rope_theta": 1e4,
        }
    )


OLMOE = {
    "model_type": "olmoe",
    "intermediate_size": 40,
    "num_experts": 10,
    "num_key_value_heads": 4,
    "norm_topk_prob": False,
    "clip_qkv": None,
    "rope_theta": 1e4,
}
QWEN = {"intermediate_size": 72, "moe_intermediate_size": 40, "num_experts": 10, "rope_theta": 1e6}


@dataclass(frozen=True)
class Published:
    options: dict
    encoder: encoders.Encoder = encoders.BF16
    strays: dict = field(default_factory=dict)  # shapes, by a name under each layer

    @property
    def settings(self):
        return SMALL | self.options


_KIMI_STRAYS = {"self_attn.rotary_emb.inv_freq": [7]}
PUBLISHED = {
    "deepseek-v3": Published(DEEPSEEK_V3, encoders.BLOCK_FP8),
    "deepseek-v2-lite": Published(DEEPSEEK_V2),
    "deepseek-v2": Published(
        DEEPSEEK_V2
        | {"q_lora_rank": 56, "topk_method": "group_limited_greedy", "n_group": 4}
        | {"topk_group": 2, "routed_scaling_factor": 4.0}
    ),
    "kimi-k2": Published(KIMI_K2, encoders.BLOCK_FP8, _KIMI_STRAYS),
    "kimi-k2-thinking": Published(KIMI_K2, encoders.INT4, _KIMI_STRAYS),
    "glm-4.5-air": Published(GLM),
    "glm-4.5-fp8": Published(GLM | {"use_qk_norm": True}, encoders.ROW_FP8),
    "gpt-oss": Published(GPT_OSS, encoders.MXFP4),
    "gpt-oss-bf16": Published(GPT_OSS),
    "ling-lite": Published(LING),
    "mixtral": Published(MIXTRAL),
    "phi-3.5-moe": Published(phi(64)),
    "phi-3.5-moe-long": Published(phi(16)),
    "olmoe": Published(OLMOE),
    "olmoe-clipped-fp16": Published(OLMOE | {"clip_qkv": 1.5}, encoders.FP16),
    "qwen2-moe": Published(
        QWEN
        | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 104}
        | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
    ),
    "qwen3-moe": Published(
        QWEN | {"model_type": "qwen3_moe", "head_dim": 16, "norm_topk_prob": True}
    ),
    "granite": Published(tiny.GRANITE),
}
