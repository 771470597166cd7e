"""The model families that we can export, in a few small files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from mobe_converters.families.declaration import Family
from mobe_converters.families.deepseek import DEEPSEEK_V2, DEEPSEEK_V3, GLM4_MOE, KIMI_K2
from mobe_converters.families.gpt_oss import GPT_OSS
from mobe_converters.families.granite_moe import GRANITE_MOE
from mobe_converters.families.ling import LING
from mobe_converters.families.mixtral import MIXTRAL, PHI_MOE
from mobe_converters.families.olmoe import OLMOE
from mobe_converters.families.qwen import QWEN2_MOE, QWEN3_MOE
from mobe_runtime.errors import MobeError

FAMILIES = {
    family.model_type: family
    for family in (
        LING,
        DEEPSEEK_V2,
        DEEPSEEK_V3,
        GLM4_MOE,
        GPT_OSS,
        GRANITE_MOE,
        KIMI_K2,
        MIXTRAL,
        OLMOE,
        PHI_MOE,
        QWEN2_MOE,
        QWEN3_MOE,
    )
}
SUPPORTED = f"Supported families: {', '.join(FAMILIES)}."


def find_family(config: Mapping[str, Any], path: Path) -> Family:
    """The family of a parsed config.json. `path` is for the message."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise MobeError(f"{path} has no model_type. {SUPPORTED}")
    if family := FAMILIES.get(model_type):
        for key, values in family.fixed.items():
            if config.get(key) not in (None, *values):
                raise MobeError(f"{path}: {key} {config[key]!r} is not supported for {model_type}.")
        return family
    nested = [config, *(part for part in config.values() if isinstance(part, dict))]
    if not any("expert" in key and value for part in nested for key, value in part.items()):
        raise MobeError(
            f"{path} describes a dense model ({model_type}), which has no experts to "
            f"factor. {SUPPORTED}"
        )
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise MobeError(f"{path}: the family {model_type!r} is not supported. {SUPPORTED}")
    return Family(model_type, decoder=None)
