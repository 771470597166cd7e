"""The files with which onnxruntime-genai opens a bundle."""

import json
from pathlib import Path

import onnx

from mobe_runtime import contract
from mobe_runtime.decoder import Decoder

_DEFAULT_LENGTH = 4096  # it makes its whole cache at the start


def genai_files(decoder: Decoder, graph: onnx.GraphProto, library: Path) -> dict[str, str]:
    """By name. There are none for what it cannot run: latent attention, stages and LongRoPE."""
    pasts = [each for each in graph.input if each.name.startswith(contract.PAST)]
    layers = sum(each.name.endswith(".value") for each in pasts)
    if not layers or contract.STAGES_KEY in decoder.properties or decoder.plans_length:
        return {}
    _, cached_heads, _, size = (axis.dim_value for axis in pasts[0].type.tensor_type.shape.dim)
    numbers = {(n.op_type, each.name): each.i for n in graph.node for each in n.attribute}
    metadata, sampling = decoder.metadata, decoder.metadata.sampling
    stops = metadata.stop_tokens or [decoder.vocabulary - 1]
    caches = [
        {f"{side}_{kind}_names": f"{prefix}%d.{kind}" for kind in ("key", "value")}
        for side, prefix in (("past", contract.PAST), ("present", contract.PRESENT))
    ]
    inputs = contract.INPUT_IDS, contract.ATTENTION_MASK, contract.POSITION_IDS
    graph_settings = {
        "filename": decoder.path.name,
        "session_options": {"custom_ops_library": library.as_posix(), "provider_options": []},
        "hidden_size": numbers.get((contract.LOOKUP_OP, "features"), 0),
        "head_size": size,
        "num_attention_heads": numbers[contract.ATTENTION_OP, "num_heads"],
        "num_key_value_heads": cached_heads,
        "num_hidden_layers": layers,
        "inputs": {name: name for name in inputs} | caches[0],
        "outputs": {contract.LOGITS: contract.LOGITS} | caches[1],
    }
    model = {
        "type": "decoder",
        "decoder": graph_settings,
        "vocab_size": decoder.vocabulary,
        "context_length": metadata.context_length,
        "bos_token_id": stops[0],
        "eos_token_id": stops,
        "pad_token_id": stops[0],
    }
    search = {
        "max_length": min(metadata.context_length, _DEFAULT_LENGTH),
        "past_present_share_buffer": True,
        "do_sample": sampling["temperature"] > 0,
    } | {name: value for name, value in sampling.items() if value and name != "min_p"}
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", **metadata.special_tokens}
    tokenizer |= {"chat_template": metadata.chat_template} if metadata.chat_template else {}
    return {
        "genai_config.json": json.dumps({"model": model, "search": search}, indent=2),
        "tokenizer.json": metadata.tokenizer,
        "tokenizer_config.json": json.dumps(tokenizer, indent=2),
    }
