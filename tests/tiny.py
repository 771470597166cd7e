"""Small random checkpoints, saved as transformers saves them."""

import json
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)

# No two sizes are equal or double, so that no transposition can hide.
COMMON = {
    "vocab_size": 261,
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
GRANITE = {
    "model_type": "granitemoe",
    "intermediate_size": 40,
    "num_local_experts": 10,
    "tie_word_embeddings": True,
    "attention_multiplier": 0.13,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
QWEN3 = {
    "model_type": "qwen3_moe",
    "moe_intermediate_size": 40,
    "intermediate_size": 72,
    "num_experts": 10,
    "head_dim": 16,
    "norm_topk_prob": True,
}
VARIANTS = {
    "granite": GRANITE,
    "granite-wide-biased": GRANITE | {"intermediate_size": 232, "attention_bias": True},
    "qwen3": QWEN3,
    "qwen3-dense-layer-window-yarn": QWEN3
    | {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "moe_intermediate_size": 88,
        "norm_topk_prob": False,
        "use_sliding_window": True,
        "sliding_window": 7,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 8.0,
            "original_max_position_embeddings": 16,
        },
    },
}


@cache
def tokenizer():
    """One token for each byte, so that most characters outside ASCII span several."""
    symbols = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE
    )


def save(folder, variant="granite", dtype=torch.float32, seed=0, saving=None, **settings):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(**COMMON | VARIANTS[variant] | settings)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms start at one and biases at zero, which would hide them
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving or {})
    tokenizer().save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reference(folder, **options):
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        experts_implementation="eager",
        output_loading_info=True,
        **options,
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    return model.eval().requires_grad_(False)
