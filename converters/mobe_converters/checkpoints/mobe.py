"""The MoBE checkpoint: its reader and its writer. docs/formats.md describes it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from mobe_converters.checkpoints.checkpoint import CONFIG_FILE, Checkpoint, layer_prefix
from mobe_converters.checkpoints.store import write_index
from mobe_converters.factoring.factors import Factors, FactorShape
from mobe_converters.files import write_json, write_tensors
from mobe_converters.geometry import PROJECTIONS
from mobe_runtime.contract import TILE
from mobe_runtime.errors import MobeError

# A type of its own makes transformers refuse the folder. Under the family's, it would load
# with random experts.
MODEL_TYPE = "mobe"
FORMAT_VERSION = 1


def matrix_name(layer: int, projection: str) -> str:
    return f"{layer_prefix(layer)}.experts.{projection}"


def base_settings(config: Mapping[str, Any], path: Path | str) -> dict[str, Any]:
    """The plain model's settings, from the config.json of either kind of checkpoint."""
    if config.get("model_type") != MODEL_TYPE:
        return dict(config)
    if config.get("format_version") != FORMAT_VERSION:
        raise MobeError(
            f"{path} has format_version {config.get('format_version')}, and this release reads "
            f"version {FORMAT_VERSION}. Upgrade mobe-export."
        )
    for key in ("base_config", "factored", "record"):
        if not isinstance(config.get(key), dict):
            raise MobeError(f"{path} is damaged: it has no {key}.")
    return dict(config["base_config"])


class MobeCheckpoint(Checkpoint):
    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        super().__init__(folder, base_settings(config, folder / CONFIG_FILE))
        self.record: dict[str, Any] = config["record"]
        self._pools: dict[str, str] = {}  # each factored matrix's pool, by name
        self.factor_shapes: dict[str, FactorShape] = {}
        for layer in self.moe_layers:
            for projection in PROJECTIONS:
                name = matrix_name(layer, projection)
                if name in config["factored"]:
                    self._open_factors(name, config["factored"][name])
                else:
                    self.store.require({f"{name}.weight": self.geometry.shape(projection)})

    def _open_factors(self, name: str, description: Any) -> None:
        geometry = self.geometry
        match description:
            case {
                "form": "select",
                "pool": str(pool),
                "block": int(block),
                "rank_blocks": int(rank_blocks),
                "pool_blocks": int(pool_blocks),
            } if 0 < block <= TILE and 0 < rank_blocks <= pool_blocks:
                shape = FactorShape(block, rank_blocks, pool_blocks)
            case _:
                raise MobeError(f"{self.folder / CONFIG_FILE} has a damaged entry for {name}.")
        self.store.require(
            {
                f"{name}.coefficients": (geometry.experts, geometry.short, shape.rank),
                pool: (pool_blocks, block, geometry.long),
            }
        )
        self.store.require({f"{name}.index": (geometry.experts, rank_blocks)}, integer=True)
        self._pools[name] = pool
        self.factor_shapes[name] = shape

    @property
    def parameters(self) -> int:
        saved = sum(shape.saving(self.geometry) for shape in self.factor_shapes.values())
        return self.original_parameters - saved

    def experts(self, layer: int, projection: str) -> torch.Tensor | Factors:
        name = matrix_name(layer, projection)
        if name not in self._pools:
            return self.store.read(f"{name}.weight")
        pool, index = self.store.read(self._pools[name]), self.store.read(f"{name}.index")
        if index.min() < 0 or index.max() >= len(pool):
            raise MobeError(f"The tensor {name}.index in {self.folder} points outside its pool.")
        return Factors(self.store.read(f"{name}.coefficients"), pool, index)


def _pool_name(matrix: str) -> str:
    return f"bases.{matrix}"


class MobeWriter:
    """Writes a checkpoint a layer at a time. Each finished layer is a point to resume from."""

    def __init__(self, source: Checkpoint, folder: Path) -> None:
        self._source = source
        self._folder = folder

    @property
    def finished(self) -> bool:
        return (self._folder / CONFIG_FILE).exists()

    def has_layer(self, layer: int) -> bool:
        return (self._folder / self._source.shard_name(layer)).exists()

    def write_layer(self, layer: int, factored: Mapping[str, Factors]) -> None:
        """Projections that are not in `factored` are copied from the source."""
        tensors = self._source.published_tensors(layer)
        pools = {}
        for projection in PROJECTIONS if layer in self._source.moe_layers else ():
            name = matrix_name(layer, projection)
            if factors := factored.get(projection):
                tensors[f"{name}.coefficients"] = factors.coefficients
                tensors[f"{name}.index"] = factors.index
                pools[_pool_name(name)] = factors.pool
            else:
                tensors[f"{name}.weight"] = self._source.dense_experts(layer, projection)
        if pools:
            write_tensors(self._bases(layer), pools)
        write_tensors(self._folder / self._source.shard_name(layer), tensors)

    def _bases(self, layer: int) -> Path:
        return self._folder / f"bases-{layer:05d}.safetensors"

    def factored(self, layer: int) -> dict[str, Factors]:
        """As `write_layer` was given it."""
        pools = load_file(self._bases(layer)) if self._bases(layer).exists() else {}
        tensors = load_file(self._folder / self._source.shard_name(layer)) if pools else {}
        names = {projection: matrix_name(layer, projection) for projection in PROJECTIONS}
        return {
            projection: Factors(
                tensors[f"{name}.coefficients"], pools[_pool_name(name)], tensors[f"{name}.index"]
            )
            for projection, name in names.items()
            if _pool_name(name) in pools
        }

    def finish(self, shapes: Mapping[str, FactorShape], record: dict[str, Any]) -> None:
        source = self._source
        write_tensors(self._folder / source.shard_name(None), source.published_tensors(None))
        write_index(self._folder)
        source.copy_companions(self._folder)
        config = {
            "model_type": MODEL_TYPE,
            "format_version": FORMAT_VERSION,
            "record": record,
            "base_config": source.settings,
            "factored": {
                name: {"form": "select", "pool": _pool_name(name), **vars(shape)}
                for name, shape in shapes.items()
            },
        }
        write_json(self._folder / CONFIG_FILE, config)
