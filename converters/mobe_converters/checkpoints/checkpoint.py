"""A model on disk, addressed by the names of transformers' modules."""

import math
import shutil
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from mobe_converters.checkpoints.architecture import Architecture
from mobe_converters.checkpoints.encodings import FLOAT_TYPES, MXFP4, Parts
from mobe_converters.checkpoints.layouts import ExpertLayout, FusedExperts
from mobe_converters.checkpoints.names import COMPANION_FILES, EMBEDDING, OUTPUT_HEAD, layer_of
from mobe_converters.checkpoints.shards import Shards
from mobe_converters.checkpoints.store import TensorStore
from mobe_converters.factoring.factors import Factors
from mobe_converters.factoring.gating import Gating
from mobe_converters.families.declaration import Settings
from mobe_converters.files import writing
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.progress import Progress
from mobe_converters.stacks import Lazy, Room, Stack, gathered

Tensors = dict[str, torch.Tensor]
EVERY = slice(None)


def named_parts(name: str, parts: Parts) -> Tensors:
    return {name + ending: part for ending, part in parts.items()}


class Checkpoint(Architecture, ABC):
    """Its weights read as floating point, however they are stored."""

    shards: Shards
    store: TensorStore

    @abstractmethod
    def tensor(self, name: str) -> torch.Tensor: ...

    @abstractmethod
    def experts(self, layer: int, projection: str) -> Stack | Factors:
        """As stored: whole, [experts, out, in], or factored."""

    def usage(self, matrix: str) -> torch.Tensor:
        """How a factored matrix's experts use their pool."""
        raise KeyError(matrix)

    def parts(self, published: str) -> Parts:
        """To copy into another checkpoint."""
        return {"": self._joined(published)}

    def expert_parts(self, layer: int, projection: str, chosen: slice = EVERY) -> Parts:
        """The same, of whole experts."""
        return {"": gathered(self.dense_experts(layer, projection))[chosen]}

    def _joined(self, published: str) -> torch.Tensor:
        first, *others = map(self.tensor, self.published[published])
        return torch.cat([first, *others]) if others else first

    def _published_names(self, layer: int | None) -> list[str]:
        return [name for name, held in self.published.items() if layer_of(held[0]) == layer]

    def published_tensors(self, layer: int | None) -> Tensors:
        return {name: self._joined(name) for name in self._published_names(layer)}

    def stored_tensors(self, layer: int | None) -> Tensors:
        """The same, but quantised ones stay so."""
        each = (named_parts(name, self.parts(name)) for name in self._published_names(layer))
        return {name: part for parts in each for name, part in parts.items()}

    @property
    def weight_bytes(self) -> int:
        return self.store.bytes

    @cached_property
    def dtype(self) -> torch.dtype:
        """Of the embedding, which is published unquantised."""
        name = EMBEDDING if EMBEDDING in self.store else self.family.published_name(EMBEDDING)
        entry = self.store.entries.get(name)
        return FLOAT_TYPES.get(entry.dtype if entry else "", torch.bfloat16)

    @property
    def left_out(self) -> tuple[str, ...]:
        """Stored tensors that the model does not use, in a few words."""
        kinds: Counter[str] = Counter()
        for name in self.store.unused:
            layer = layer_of(name)
            if layer is not None and layer not in self.layers:
                kinds[f"layer {layer}, for multi-token prediction"] = 1
            else:
                kinds[".".join(name.split(".")[-2:])] += 1
        return tuple(kind if count == 1 else f"{count} of {kind}" for kind, count in kinds.items())

    def neuron_biases(self, layer: int) -> torch.Tensor | None:
        """The experts' on gate and up, [experts, 2, width]."""
        layout = self.module_layout
        name = f"{self.block(layer)}.{layout.gate_up}_bias"
        if name not in self.shapes:
            return None
        both = self.tensor(name)
        return torch.stack(
            [both[:, layout.rows(each, both.shape[1])] for each in ("gate", "up")], 1
        )

    def gating(self, layer: int) -> Gating:
        module = self.skeleton.get_submodule(f"{self.block(layer)}.experts")
        return Gating(
            lambda gate, up: module._apply_gate(self.module_layout.joined(gate, up)),
            self.neuron_biases(layer),
        )

    def require_finite(self, progress: Progress) -> None:
        """Reads every weight, which takes seconds where fitting them takes an hour."""
        progress.start("Reading", len(self.layers) + 1)
        for layer in (None, *self.layers):
            for name in self.names(layer):
                self.tensor(name)
            if layer is not None and layer in self.moe_layers:
                for projection in PROJECTIONS:
                    if isinstance(stack := self.experts(layer, projection), Lazy):
                        for group in Room().groups(stack.shape):
                            stack[group]
            progress.advance()

    def dense_experts(self, layer: int, projection: str) -> Stack:
        """[experts, out, in]; in fp32 if they had to be rebuilt."""
        stored = self.experts(layer, projection)
        if not isinstance(stored, Factors):
            return stored
        geometry = self.geometry
        rebuilt = Lazy((geometry.experts, geometry.short, geometry.long), stored.rebuild)
        return rebuilt if geometry.pool_first(projection) else rebuilt.mT

    def companions(self) -> list[Path]:
        return [self.folder / name for name in COMPANION_FILES if (self.folder / name).is_file()]

    def stamps(self) -> list[tuple[str | int, ...]]:
        """They change with any of its files."""
        return [*map(self.shards.stamp, [self.config_path, *self.store.files, *self.companions()])]

    def copy_companions(self, folder: Path) -> None:
        for file in self.companions():
            with writing(folder / file.name):
                shutil.copyfile(file, folder / file.name)


class DerivedCheckpoint(Checkpoint):
    """Another's architecture, with weights that are computed from that one's."""

    def __init__(self, base: Checkpoint) -> None:
        vars(self).update(vars(base))


class StoredCheckpoint(Checkpoint):
    """Opening one checks every tensor's name, shape and type, and reads no weights."""

    def __init__(self, shards: Shards, settings: Settings) -> None:
        super().__init__(shards.folder, settings)
        self.shards, self.store = shards, TensorStore(shards, self.scale_block)
        self._rows: dict[str, tuple[str, tuple[slice, ...]]] = {}  # where each tensor is stored
        if self._has_own_head():
            self.shapes[OUTPUT_HEAD] = self.shapes[EMBEDDING]
            self.original_parameters += math.prod(self.shapes[EMBEDDING])
        for published, held in self.published.items():
            self._locate(published, held)

    def _locate(self, published: str, held: list[str]) -> None:
        if len(held) == 1:
            # transformers keeps its modules' names when told not to restore the published ones.
            stored = held[0] if held[0] in self.store else published
            self.store.require({stored: self.shapes[held[0]]})
            self._rows[held[0]] = stored, ()
            return
        first = 0
        for name in held:
            self._rows[name] = published, (slice(first, first + self.shapes[name][0]),)
            first += self.shapes[name][0]
        self.store.require({published: (first, *self.shapes[held[0]][1:])})

    def _has_own_head(self) -> bool:
        """Like transformers, prefer a stored head that differs to a config that ties it."""
        if OUTPUT_HEAD in self.shapes or OUTPUT_HEAD not in self.store:
            return False
        pair = OUTPUT_HEAD, self.family.published_name(EMBEDDING)
        self.store.require(dict.fromkeys(pair, self.shapes[EMBEDDING]))
        return not torch.equal(*map(self.store.read, pair))

    def tensor(self, name: str) -> torch.Tensor:
        return self.store.read(*self._rows[name])

    def parts(self, published: str) -> Parts:
        return self.store.parts(self._rows[self.published[published][0]][0])

    def experts(self, layer: int, projection: str) -> Stack | Factors:
        return Lazy(
            self.geometry.shape(projection),
            lambda chosen: self.store.decoded(self.expert_parts(layer, projection, chosen)),
        )


class PlainCheckpoint(StoredCheckpoint):
    def __init__(self, shards: Shards, settings: Settings) -> None:
        super().__init__(shards, settings)
        self._blocks = {layer: self._find_experts(layer) for layer in self.moe_layers}
        for block, layout in self._blocks.values():
            self.store.require(layout.shapes(block, self.geometry))

    def _find_experts(self, layer: int) -> tuple[str, ExpertLayout]:
        block, layout = self.block(layer), self.published_layout
        if f"{block}.{self.module_layout.down}" in self.store:
            layout = self.module_layout
        else:
            block = self.published_block(layer)
        if (
            isinstance(layout, FusedExperts)
            and self.store.encoding(f"{block}.{layout.down}") is MXFP4
        ):
            layout = replace(layout, transposed=False)  # its groups always lie along the input
        return block, layout

    def expert_parts(self, layer: int, projection: str, chosen: slice = EVERY) -> Parts:
        block, layout = self._blocks[layer]
        return layout.parts(self.store, block, projection, range(self.geometry.experts)[chosen])
