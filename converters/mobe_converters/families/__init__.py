"""The supported model families, one small file each."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mobe_converters.families.declaration import Family
from mobe_converters.families.granite_moe import GRANITE_MOE
from mobe_converters.families.qwen3_moe import QWEN3_MOE
from mobe_runtime.errors import MobeError

FAMILIES = {family.model_type: family for family in (GRANITE_MOE, QWEN3_MOE)}


def find_family(config: Mapping[str, Any], path: Path | str) -> Family:
    """The family of a parsed config.json. `path` is for the message."""
    model_type = config.get("model_type")
    supported = f"Supported families: {', '.join(FAMILIES)}."
    if not isinstance(model_type, str):
        raise MobeError(f"{path} has no model_type. {supported}")
    if model_type not in FAMILIES:
        nested = [config, *(part for part in config.values() if isinstance(part, dict))]
        if not any("expert" in key and value for part in nested for key, value in part.items()):
            raise MobeError(
                f"{path} describes a dense model ({model_type}), which has no experts to "
                f"factor. {supported}"
            )
        raise MobeError(f"{path}: the family {model_type!r} is not supported. {supported}")
    if config.get("quantization_config"):
        raise MobeError(
            f"{path} has a quantization_config, and quantised weights are not supported. "
            "Use the model's bf16, fp16 or fp32 release."
        )
    return FAMILIES[model_type]
