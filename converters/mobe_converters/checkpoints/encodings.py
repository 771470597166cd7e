"""Weights that are published quantised. Such a weight is several tensors, its parts."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mobe_runtime.errors import MobeError

Shape = tuple[int, ...]
Parts = dict[str, torch.Tensor]  # by what each adds to the weight's name

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_METHODS = ("fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors")
_USUAL_BLOCK = (128, 128)
_MX_GROUP = 32
_LARGEST_MX_SCALE = 253  # from here on, weights overflow
_CODES_IN_A_WORD = 8


@dataclass(frozen=True)
class Encoding:
    codes: str  # the two parts' endings
    scales: str
    code_type: str  # as safetensors names them
    scale_types: tuple[str, ...]
    # From the parts' shapes and the config's block. None if they do not fit together.
    shape: Callable[[Shape, Shape, Shape], Shape | None]
    decode: Callable[[torch.Tensor, torch.Tensor, Shape], torch.Tensor]


def _runs(weight: Shape, scales: Shape, block: Shape) -> Shape | None:
    """How many weights share a scale, along each axis."""
    if not max(2, len(scales)) <= len(weight):
        return None
    scales += (1,) * (len(weight) - len(scales))
    runs = []
    for size, count, usual in zip(weight, scales, (1,) * (len(weight) - 2) + block, strict=True):
        fitting = [run for run in (usual, size, 1) if run and math.ceil(size / run) == count]
        if not fitting:
            return None
        runs.append(fitting[0])
    return tuple(runs)


def _scaled(codes: torch.Tensor, scales: torch.Tensor, block: Shape) -> torch.Tensor:
    """In fp32, which alone holds the products. transformers fails on a partial last block."""
    runs = _runs(codes.shape, scales.shape, block)
    assert runs is not None
    *_, height, width = runs
    scales = scales.float().view(*scales.shape, *[1] * (codes.ndim - scales.ndim))
    scales = scales.repeat_interleave(height, -2)[..., : codes.shape[-2], :, None]
    weights, whole = codes.float(), codes.shape[-1] // width
    weights[..., : whole * width].unflatten(-1, (whole, width)).mul_(scales[..., :whole, :])
    weights[..., whole * width :] *= scales[..., -1, :]
    return weights


def _fp8_shape(codes: Shape, scales: Shape, block: Shape) -> Shape | None:
    return codes if _runs(codes, scales, block) else None


def _int4_shape(codes: Shape, scales: Shape, block: Shape) -> Shape | None:
    unpacked = (*codes[:-1], *(words * _CODES_IN_A_WORD for words in codes[-1:]))
    return _fp8_shape(unpacked, scales, block)


def _int4(codes: torch.Tensor, scales: torch.Tensor, block: Shape) -> torch.Tensor:
    # Slow to import, and few checkpoints need it.
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    shape = torch.Size([*codes.shape[:-1], codes.shape[-1] * _CODES_IN_A_WORD])
    return _scaled(unpack_from_int32(codes, 4, shape), scales, block)


def _mxfp4_shape(codes: Shape, scales: Shape, block: Shape) -> Shape | None:
    fits = len(scales) == 3 and codes == (*scales, _MX_GROUP // 2)
    return (*scales[:2], scales[2] * _MX_GROUP) if fits else None


def _mxfp4(codes: torch.Tensor, scales: torch.Tensor, block: Shape) -> torch.Tensor:
    """bf16 holds it exactly."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    weights = torch.empty(*scales.shape[:2], scales.shape[2] * _MX_GROUP, dtype=torch.bfloat16)
    for matrix, *parts in zip(weights, codes.split(1), scales.split(1), strict=True):
        matrix.copy_(convert_moe_packed_tensors(*parts)[0].mT)
    return weights


MXFP4 = Encoding("_blocks", "_scales", "U8", ("U8",), _mxfp4_shape, _mxfp4)
ENCODINGS = (
    Encoding("", "_scale_inv", "F8_E4M3", (*FLOAT_TYPES,), _fp8_shape, _scaled),
    Encoding("", "_scale", "F8_E4M3", (*FLOAT_TYPES,), _fp8_shape, _scaled),
    Encoding("_packed", "_scale", "I32", (*FLOAT_TYPES,), _int4_shape, _int4),
    MXFP4,
)


def is_finite(name: str, part: torch.Tensor) -> bool:
    """Whether it stands for finite numbers. FP8's NaN is all ones, with either sign."""
    if part.dtype == torch.float8_e4m3fn:
        return bool(part.view(torch.int8).max() < 127 and part.view(torch.uint8).max() < 255)
    if name.endswith(MXFP4.scales):
        return bool(part.max() < _LARGEST_MX_SCALE)
    return all(bound.isfinite() for bound in part.aminmax())


def scale_block(settings: Mapping[str, Any], path: Path) -> Shape:
    """The rows and columns that share a scale. It refuses an encoding that we would misread."""
    config = settings.get("quantization_config")
    if not config:
        return _USUAL_BLOCK
    try:
        method = config.get("quant_method")
        if method not in _METHODS:
            raise ValueError(f"the method {method!r}")
        if config.get("transform_config"):
            raise ValueError("a transform_config")
        groups = (config.get("config_groups") or {}).values()
        blocks = {_group_block(group["weights"]) for group in groups if group.get("weights")}
        if len(blocks := blocks - {None}) > 1:
            raise ValueError("several sizes of group")
        rows, columns = next(iter(blocks), None) or config.get("weight_block_size") or _USUAL_BLOCK
        return int(rows), int(columns)
    except (AttributeError, TypeError, ValueError) as error:
        raise MobeError(
            f"{path} has a quantization_config that is not supported: {error}. Weights can be "
            "bf16, fp16, fp32, FP8, MXFP4, or compressed-tensors' symmetric int4."
        ) from error


def _group_block(weights: Mapping[str, Any]) -> Shape | None:
    """Of one of compressed-tensors' schemes."""
    kind = f"{weights.get('type')}{weights.get('num_bits')}"
    if kind not in ("int4", "float8") or not weights.get("symmetric", True):
        raise ValueError(f"{'' if weights.get('symmetric', True) else 'asymmetric '}{kind}")
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise ValueError("groups in the activations' order")
    if weights.get("block_structure"):
        return tuple(weights["block_structure"])
    return (1, weights["group_size"]) if (weights.get("group_size") or 0) > 0 else None


def has_four_bits(config: Mapping[str, Any]) -> bool:
    """Of a quantization_config that `scale_block` accepts. The others have eight."""
    schemes = (group.get("weights") or {} for group in (config.get("config_groups") or {}).values())
    return config["quant_method"] == "mxfp4" or any(each.get("num_bits") == 4 for each in schemes)
