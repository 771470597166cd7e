"""A model as its config and its shard index tell it, with no weights at hand."""

from typing import cast

import torch

from mobe_converters.checkpoints.architecture import Architecture
from mobe_converters.checkpoints.encodings import has_four_bits
from mobe_converters.checkpoints.shards import INDEX_FILE, SINGLE_FILE, Shards
from mobe_converters.families.declaration import Settings
from mobe_converters.files import read_json
from mobe_converters.geometry import PROJECTIONS

_FOUR_BIT_BYTES = 0.55  # with their scales


class Outline(Architecture):
    def __init__(self, shards: Shards, settings: Settings, is_factored: bool) -> None:
        super().__init__(shards.folder, settings)
        self.dtype = cast(torch.dtype, self.config.dtype or torch.bfloat16)
        self.shards, self.is_factored = shards, is_factored

    @property
    def weight_bytes(self) -> int:
        """Of the files, or of those that the index describes, or by the config."""
        index, shards = self.folder / INDEX_FILE, self.shards
        if (index.exists() or shards.has(self.folder / SINGLE_FILE)) and all(
            map(shards.has, files := shards.files())
        ):
            return sum(map(shards.size, files))
        metadata = read_json(index).get("metadata") if index.exists() else None
        if isinstance(metadata, dict) and isinstance(metadata.get("total_size"), int):
            return int(metadata["total_size"])
        experts = len(self.moe_layers) * len(PROJECTIONS) * self.geometry.parameters
        each: float = self.dtype.itemsize
        if self.is_quantised:
            each = _FOUR_BIT_BYTES if has_four_bits(self.settings["quantization_config"]) else 1
        return int(experts * each + (self.original_parameters - experts) * self.dtype.itemsize)
