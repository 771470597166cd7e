"""The published encodings, written from their descriptions."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_FP8_LARGEST = 448


def _fp8(ending, rows, columns):
    def encode(weight):
        bands = [band.split(columns, 1) for band in weight.float().split(rows)]
        scales = torch.tensor([[block.abs().max() for block in band] for band in bands])
        scales /= _FP8_LARGEST
        row, column = torch.meshgrid(*map(torch.arange, weight.shape), indexing="ij")
        each = scales[row // rows, column // columns]
        codes = (weight / each).to(torch.float8_e4m3fn)
        return {"": codes, ending: scales}, codes.float() * each

    return encode


def _int4(weight):
    groups = weight.float().unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2, keepdim=True) / 7.5).bfloat16()
    codes = (groups / scales).round().clamp(-8, 7)
    words = ((codes.long() + 8).view(len(weight), -1, 8) << 4 * torch.arange(8)).sum(2)
    shape = torch.tensor(weight.shape, dtype=torch.int32)
    parts = {"_packed": words.int(), "_scale": scales[..., 0], "_shape": shape}
    return parts, (codes * scales.float()).flatten(1)


def _mxfp4(weight):
    groups = weight.mT.float().unflatten(2, (-1, 32))
    exponents = (groups.abs().amax(3, keepdim=True) / 6).log2().ceil()
    codes = ((groups / 2**exponents)[..., None] - _E2M1).abs().argmin(-1)
    parts = {
        "_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(),
        "_scales": (exponents[..., 0] + 127).byte(),
    }
    return parts, (_E2M1[codes] * 2**exponents).flatten(2).mT


@dataclass(frozen=True)
class Encoder:
    dtype: torch.dtype = torch.bfloat16  # of what is not quantised
    names: str = "$^"
    quantise: Callable | None = None
    config: dict | None = None

    def encode(self, name, weight):
        """The tensors to store, and the values that they stand for."""
        if not re.search(self.names, name):
            stored = weight if "e_score" in name else weight.to(self.dtype)
            return {name: stored}, stored.float()
        parts, values = self.quantise(weight)
        return {name + ending: part for ending, part in parts.items()}, values


def _compressed_tensors(layout, **weights):
    group = {"targets": ["Linear"], "weights": weights | {"symmetric": True}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"0": group}}


_PROJECTIONS = r"_proj(_with_mqa)?\.weight"
BF16, FP16 = Encoder(), Encoder(torch.float16)
BLOCK_FP8 = Encoder(
    names=_PROJECTIONS,
    quantise=_fp8("_scale_inv", 128, 128),
    config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
)
ROW_FP8 = Encoder(
    names=_PROJECTIONS,
    quantise=_fp8("_scale", 1, 2**20),
    config=_compressed_tensors("float-quantized", type="float", num_bits=8, strategy="channel"),
)
INT4 = Encoder(
    names=r"\.experts\.",
    quantise=_int4,
    config=_compressed_tensors("pack-quantized", type="int", num_bits=4, group_size=32),
)
MXFP4 = Encoder(names=r"experts\.\w+_proj$", quantise=_mxfp4, config={"quant_method": "mxfp4"})
