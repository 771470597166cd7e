"""The MoBE checkpoint: its reader and its writer. docs/formats.md describes it."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from mobe_converters.checkpoints.checkpoint import EVERY, Checkpoint, StoredCheckpoint, named_parts
from mobe_converters.checkpoints.encodings import Parts
from mobe_converters.checkpoints.names import CONFIG_FILE, MODEL_TYPE, matrix_name, matrix_place
from mobe_converters.checkpoints.shards import Shards
from mobe_converters.checkpoints.store import write_index
from mobe_converters.factoring.factors import Bases, Factors, FactorShape
from mobe_converters.files import write_json, write_tensors, writing
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.options import ACTIVATIONS
from mobe_converters.stacks import Stack
from mobe_runtime.contract import TILE
from mobe_runtime.errors import MobeError

FORMAT_VERSION = 1
AUTHORS_KEY = "num_B"  # of the config, in the format of the paper's authors


def base_settings(config: Mapping[str, Any], path: Path | str) -> dict[str, Any]:
    """The plain model's settings, from the config.json of any kind of checkpoint."""
    if AUTHORS_KEY in config:
        # The last two name the authors' own classes.
        theirs = (AUTHORS_KEY, "activation", "architectures", "auto_map")
        return {key: value for key, value in config.items() if key not in theirs}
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


def usage_name(matrix: str, activation: str | None) -> str:
    return f"{matrix}.mixing" if activation else f"{matrix}.index"


def _pool_name(matrix: str, shape: FactorShape) -> str:
    return f"bases.{shape.owner(matrix)}"


def _describe(matrix: str, shape: FactorShape) -> dict[str, Any]:
    form = {"form": "mix", "activation": shape.activation} if shape.activation else {}
    sizes = {key: getattr(shape, key) for key in ("block", "rank_blocks", "pool_blocks")}
    return {"form": "select", "pool": _pool_name(matrix, shape)} | form | sizes


def _described(description: Any) -> tuple[str, FactorShape] | None:
    """The pool's name and the shape, unless the entry is damaged."""
    match description:
        case {
            "form": form,
            "pool": str(pool),
            "block": int(block),
            "rank_blocks": int(rank_blocks),
            "pool_blocks": int(pool_blocks),
        } if 0 < block <= TILE and 0 < rank_blocks <= pool_blocks:
            activation = description.get("activation")
            if form == "select":
                return pool, FactorShape(block, rank_blocks, pool_blocks)
            if form == "mix" and activation in ACTIVATIONS and not pool_blocks % rank_blocks:
                return pool, FactorShape(block, rank_blocks, pool_blocks, activation)
    return None


class FactoredCheckpoint(StoredCheckpoint):
    """A MoBE checkpoint, in our format or the authors'."""

    is_factored = True
    record: dict[str, Any]

    @abstractmethod
    def bases(self, matrix: str) -> Bases: ...

    @abstractmethod
    def expert_parts(self, layer: int, projection: str, chosen: slice = EVERY) -> Parts:
        """Of the whole experts, or of their coefficients."""

    def experts(self, layer: int, projection: str) -> Stack | Factors:
        if (name := matrix_name(layer, projection)) not in self.factor_shapes:
            return super().experts(layer, projection)
        return Factors(self.store.decoded(self.expert_parts(layer, projection)), self.bases(name))


class MobeCheckpoint(FactoredCheckpoint):
    def __init__(self, shards: Shards, settings: dict[str, Any], config: Mapping[str, Any]) -> None:
        super().__init__(shards, settings)
        self.record = config["record"]
        self._pools: dict[str, str] = {}  # each factored matrix's pool, by name
        for layer in self.moe_layers:
            for projection in PROJECTIONS:
                name = matrix_name(layer, projection)
                if name in config["factored"]:
                    self._open_factors(name, config["factored"][name])
                else:
                    self.store.require({f"{name}.weight": self.geometry.shape(projection)})
        for name, pool in self._pools.items():
            users = tuple(user for user, used in self._pools.items() if used == pool)
            if len({matrix_place(user)[1] for user in users}) > 1:
                raise MobeError(f"{self.config_path} gives the pool {pool} to two projections.")
            if len(users) > 1:
                self.factor_shapes[name] = replace(self.factor_shapes[name], shared_by=users)

    def _open_factors(self, name: str, description: Any) -> None:
        if not (described := _described(description)):
            raise MobeError(f"{self.folder / CONFIG_FILE} has a damaged entry for {name}.")
        geometry, (pool, shape) = self.geometry, described
        self.store.require(
            {
                f"{name}.coefficients": (geometry.experts, geometry.short, shape.rank),
                pool: (shape.pool_blocks, shape.block, geometry.long),
            }
        )
        usage = {usage_name(name, shape.activation): (geometry.experts, shape.usage_size)}
        self.store.require(usage, integer=not shape.activation)
        self._pools[name], self.factor_shapes[name] = pool, shape

    def usage(self, matrix: str) -> torch.Tensor:
        shape = self.factor_shapes[matrix]
        name = usage_name(matrix, shape.activation)
        usage = self.store.read(name)
        if shape.activation:
            return usage.float()
        if usage.min() < 0 or usage.max() >= shape.pool_blocks:
            raise MobeError(f"The tensor {name} in {self.folder} points outside its pool.")
        return usage

    def bases(self, matrix: str) -> Bases:
        activation = self.factor_shapes[matrix].activation
        return Bases(self.store.read(self._pools[matrix]), self.usage(matrix), activation)

    def expert_parts(self, layer: int, projection: str, chosen: slice = EVERY) -> Parts:
        name = matrix_name(layer, projection)
        kind = "coefficients" if name in self._pools else "weight"
        return self.store.parts(f"{name}.{kind}", (chosen,))


class MobeWriter:
    """Writes a checkpoint a layer at a time. Each finished layer is a point to resume from."""

    def __init__(self, source: Checkpoint, folder: Path, shapes: Mapping[str, FactorShape]) -> None:
        self._source, self._folder, self._shapes = source, folder, shapes
        with writing(folder):
            folder.mkdir(exist_ok=True)

    @property
    def finished(self) -> bool:
        return (self._folder / CONFIG_FILE).exists()

    def has_layer(self, layer: int) -> bool:
        return (self._folder / self._source.shard_name(layer)).exists()

    def write_layer(self, layer: int, factored: Mapping[str, Factors]) -> None:
        """Projections that are not in `factored` are copied from the source."""
        tensors = self._source.stored_tensors(layer)
        pools = {}
        for projection in PROJECTIONS if layer in self._source.moe_layers else ():
            name = matrix_name(layer, projection)
            if not (shape := self._shapes.get(name)):
                parts = self._source.expert_parts(layer, projection)
                tensors |= named_parts(f"{name}.weight", parts)
                continue
            experts = factored.get(projection) or self._source.experts(layer, projection)
            assert isinstance(experts, Factors)
            tensors[f"{name}.coefficients"] = experts.coefficients
            tensors[usage_name(name, shape.activation)] = experts.bases.usage
            if shape.owner(name) == name:
                pools[_pool_name(name, shape)] = experts.bases.pool
        if pools:
            write_tensors(self._bases(layer), pools)
        write_tensors(self._folder / self._source.shard_name(layer), tensors)

    def _bases(self, layer: int) -> Path:
        return self._folder / f"bases-{layer:05d}.safetensors"

    def factors(self, layer: int) -> dict[str, Factors]:
        """As `write_layer` was given them."""
        names = {projection: matrix_name(layer, projection) for projection in PROJECTIONS}
        return {
            key: self._factors(layer, name) for key, name in names.items() if name in self._shapes
        }

    def _factors(self, layer: int, name: str) -> Factors:
        shape = self._shapes[name]
        tensors = load_file(self._folder / self._source.shard_name(layer))
        pool = load_file(self._bases(matrix_place(shape.owner(name))[0]))[_pool_name(name, shape)]
        bases = Bases(pool, tensors[usage_name(name, shape.activation)], shape.activation)
        return Factors(tensors[f"{name}.coefficients"], bases)

    def finish(self, record: dict[str, Any]) -> None:
        source = self._source
        write_tensors(self._folder / source.shard_name(None), source.stored_tensors(None))
        write_index(self._folder)
        source.copy_companions(self._folder)
        config = {
            "model_type": MODEL_TYPE,
            "format_version": FORMAT_VERSION,
            "record": record,
            "base_config": source.settings,
            "factored": {name: _describe(name, shape) for name, shape in self._shapes.items()},
        }
        write_json(self._folder / CONFIG_FILE, config)
