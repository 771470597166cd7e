"""Checkpoints in the format of the MoBE paper's authors. docs/formats.md describes it."""

import torch

from mobe_converters.checkpoints.checkpoint import EVERY
from mobe_converters.checkpoints.encodings import Parts
from mobe_converters.checkpoints.layouts import NAMED_EXPERTS
from mobe_converters.checkpoints.mobe import AUTHORS_KEY, FactoredCheckpoint
from mobe_converters.checkpoints.names import matrix_name, matrix_place
from mobe_converters.checkpoints.shards import Shards
from mobe_converters.factoring.factors import Bases, FactorShape
from mobe_converters.families.declaration import Settings
from mobe_runtime.contract import TILE
from mobe_runtime.errors import MobeError


class AuthorsCheckpoint(FactoredCheckpoint):
    """Each layer's gate and up are in the mix form, with a rank of the experts' width."""

    def __init__(self, shards: Shards, settings: Settings, config: Settings) -> None:
        super().__init__(shards, settings)
        geometry, bases = self.geometry, config[AUTHORS_KEY]
        if not isinstance(bases, int) or bases < 1 or not geometry.pool_along_hidden:
            raise MobeError(
                f"{self.config_path}: num_B must be a count of bases, for experts that are no "
                "wider than hidden_size."
            )
        if not self.family.hosted:
            self.settings = settings | {"architectures": [type(self.skeleton).__name__]}
        self.record = {"source": {"format": "inclusionAI/MoBE"}}
        self._experts = range(geometry.experts)
        block = max(size for size in range(1, TILE + 1) if geometry.width % size == 0)
        blocks, activation = geometry.width // block, config.get("activation")
        shape = FactorShape(
            block, blocks, bases * blocks, "tanh" if activation == "tanh" else "silu"
        )
        for layer in self.moe_layers:
            self._require_experts(layer, "down", geometry.hidden)
            for projection in ("gate", "up"):
                self._require_experts(layer, projection, geometry.width)
                self._require_bases(matrix_name(layer, projection), bases)
                self.factor_shapes[matrix_name(layer, projection)] = shape

    def _names(self, layer: int, projection: str) -> list[str]:
        return NAMED_EXPERTS.names(self.published_block(layer), projection, self._experts)

    def _require_experts(self, layer: int, projection: str, rows: int) -> None:
        shape = rows, self.geometry.width
        self.store.require(dict.fromkeys(self._names(layer, projection), shape))

    def _halves(self, matrix: str, letter: str) -> list[str]:
        """Kimi's experts fall in two halves, each with bases of its own."""
        layer, projection = matrix_place(matrix)
        name = f"{self.published_block(layer)}.{letter}_{projection}"
        return [f"{name}_0", f"{name}_1"] if f"{name}_0" in self.store else [name]

    def _require_bases(self, matrix: str, bases: int) -> None:
        geometry, pools, weights = self.geometry, *(self._halves(matrix, each) for each in "BW")
        if bases % len(pools) or geometry.experts % len(pools):
            raise MobeError(f"{self.config_path}: num_B and the number of experts must be even.")
        bases, experts = bases // len(pools), geometry.experts // len(pools)
        self.store.require(dict.fromkeys(pools, (bases, geometry.width, geometry.hidden)))
        self.store.require(dict.fromkeys(weights, (experts, bases)))

    def usage(self, matrix: str) -> torch.Tensor:
        halves = [self.store.read(name).float() for name in self._halves(matrix, "W")]
        usage: torch.Tensor = torch.block_diag(*halves)
        return usage

    def bases(self, matrix: str) -> Bases:
        shape = self.factor_shapes[matrix]
        pool = torch.cat([self.store.read(name) for name in self._halves(matrix, "B")])
        pool = pool.view(shape.pool_blocks, shape.block, -1)
        return Bases(pool, self.usage(matrix), shape.activation)

    def expert_parts(self, layer: int, projection: str, chosen: slice = EVERY) -> Parts:
        return self.store.stacked(self._names(layer, projection)[chosen])
