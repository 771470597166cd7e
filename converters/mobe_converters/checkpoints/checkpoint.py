"""A model on disk, addressed by the names of transformers' modules."""

import copy
import math
import shutil
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from mobe_converters.checkpoints.layouts import MODULE_LAYOUT
from mobe_converters.checkpoints.store import FLOAT_TYPES, TensorStore
from mobe_converters.factoring.factors import Factors, FactorShape
from mobe_converters.families import find_family
from mobe_converters.files import writing
from mobe_converters.geometry import PROJECTIONS, Geometry
from mobe_converters.progress import Progress
from mobe_runtime.errors import MobeError

CONFIG_FILE = "config.json"
EMBEDDING = "model.embed_tokens.weight"
OUTPUT_HEAD = "lm_head.weight"
# Everything but the config and the weights that travels with a model. No code.
COMPANION_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "generation_config.json",
    "LICENSE",
)


def layer_prefix(layer: int) -> str:
    return f"model.layers.{layer}"


def matrix_name(layer: int, projection: str) -> str:
    """Of one projection of a layer's routed experts."""
    return f"{layer_prefix(layer)}.experts.{projection}"


def matrix_place(name: str) -> tuple[int, str]:
    """The inverse of `matrix_name`."""
    *_, layer, _, projection = name.split(".")
    return int(layer), projection


class Checkpoint(ABC):
    """Opening one checks every tensor's name, shape and type, and reads no weights."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.folder = folder
        self.settings = settings  # the plain model's config.json
        self.family = find_family(settings, folder / CONFIG_FILE)
        self.store = TensorStore(folder)
        self.factor_shapes: dict[str, FactorShape] = {}  # by the matrix's name
        try:
            self.config = AutoConfig.for_model(**settings)
            self._require_plausible_depth()
            self.decoder = self.family.decoder(self.config)
            self.skeleton = self.new_skeleton()
        except MobeError:
            raise
        except Exception as error:  # transformers has no one type for a bad setting
            cause = " ".join(str(error).split())
            raise MobeError(f"{folder / CONFIG_FILE} is not a valid config: {cause}") from error
        self.layers = range(self.config.num_hidden_layers)
        self.geometry = Geometry(
            experts=self.config.num_local_experts,
            top_k=self.config.num_experts_per_tok,
            hidden=self.config.hidden_size,
            width=self.decoder.expert_width,
        )
        # A tied output head is not among them.
        parameters = {name: tuple(value.shape) for name, value in self.skeleton.named_parameters()}
        self.original_parameters = sum(map(math.prod, parameters.values()))
        self.shapes = {name: shape for name, shape in parameters.items() if ".experts." not in name}
        self.moe_layers = [
            layer
            for layer in self.layers
            if f"{self.block(layer)}.{MODULE_LAYOUT.down}" in parameters
        ]
        self._require_supported()
        self.store.require({self.stored_name(name): shape for name, shape in self.shapes.items()})
        if self._has_own_head():
            self.shapes[OUTPUT_HEAD] = self.shapes[EMBEDDING]
            self.original_parameters += math.prod(self.shapes[EMBEDDING])

    def _require_plausible_depth(self) -> None:
        # Building the modules of an absurd number of layers would take minutes.
        if self.config.num_hidden_layers > len(self.store.entries):
            raise ValueError("num_hidden_layers is more than the weights hold.")

    def _require_supported(self) -> None:
        path = self.folder / CONFIG_FILE
        if not self.moe_layers:
            raise MobeError(f"{path} describes a dense model: no layer has experts.")
        if not 1 <= self.geometry.top_k <= self.geometry.experts:
            raise MobeError(f"{path}: num_experts_per_tok must be from 1 to the number of experts.")
        if self.config.hidden_act not in ("silu", "swish"):
            raise MobeError(f"{path}: hidden_act {self.config.hidden_act!r} is not supported.")

    def _has_own_head(self) -> bool:
        """Like transformers, prefer a stored head that differs to a config that ties it."""
        if OUTPUT_HEAD in self.shapes or OUTPUT_HEAD not in self.store:
            return False
        self.store.require({OUTPUT_HEAD: self.shapes[EMBEDDING]})
        return not torch.equal(self.store.read(OUTPUT_HEAD), self.store.read(EMBEDDING))

    def new_skeleton(self, dtype: torch.dtype = torch.float32, experts: str = "eager") -> Any:
        """transformers' own model for this config, with no weights."""
        config = copy.deepcopy(self.config)
        config.output_router_logits = False
        with torch.device("meta"):
            # A config may name code of its own, or kernels on the hub. These settings overrule it.
            model = AutoModelForCausalLM.from_config(
                config,
                dtype=dtype,
                trust_remote_code=False,
                attn_implementation="sdpa",
                experts_implementation=experts,
            )
        model.model.rotary_emb = type(model.model.rotary_emb)(config)
        return model.eval().requires_grad_(False)

    @property
    def parameters(self) -> int:
        saved = sum(shape.saving(self.geometry) for shape in self.factor_shapes.values())
        return self.original_parameters - round(saved)

    @property
    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.store.files)

    @cached_property
    def dtype(self) -> torch.dtype:
        return FLOAT_TYPES[self.store.entry(EMBEDDING).dtype]

    @property
    def head_name(self) -> str:
        return OUTPUT_HEAD if OUTPUT_HEAD in self.shapes else EMBEDDING

    def block(self, layer: int) -> str:
        return f"{layer_prefix(layer)}.{self.family.block}"

    def published_name(self, name: str) -> str:
        for ending, published in self.family.published_names.items():
            if name.endswith(ending):
                return name.removesuffix(ending) + published
        return name

    def stored_name(self, name: str) -> str:
        return name if name in self.store else self.published_name(name)

    def tensor(self, name: str) -> torch.Tensor:
        return self.store.read(self.stored_name(name))

    def names(self, layer: int | None) -> list[str]:
        """A layer's tensors but for its routed experts; for None, those outside the layers."""
        if layer is None:
            return [name for name in self.shapes if not name.startswith("model.layers.")]
        return [name for name in self.shapes if name.startswith(f"{layer_prefix(layer)}.")]

    def published_tensors(self, layer: int | None) -> dict[str, torch.Tensor]:
        return {self.published_name(name): self.tensor(name) for name in self.names(layer)}

    def shard_name(self, layer: int | None) -> str:
        """The file in which our writers put `names(layer)`."""
        number = 1 if layer is None else layer + 2
        return f"model-{number:05d}-of-{len(self.layers) + 1:05d}.safetensors"

    @abstractmethod
    def experts(self, layer: int, projection: str) -> torch.Tensor | Factors:
        """As stored: whole, [experts, out, in], or factored."""

    def usage(self, matrix: str) -> torch.Tensor:
        """How a factored matrix's experts use their pool."""
        raise KeyError(matrix)

    def require_finite(self, progress: Progress) -> None:
        """Reads every weight, which takes seconds where fitting them takes an hour."""
        progress.start("Reading", len(self.layers) + 1)
        for layer in (None, *self.layers):
            for name in self.names(layer):
                self.tensor(name)
            if layer is not None and layer in self.moe_layers:
                for projection in PROJECTIONS:
                    self.experts(layer, projection)
            progress.advance()

    def dense_experts(self, layer: int, projection: str) -> torch.Tensor:
        """[experts, out, in]; in fp32 if they had to be rebuilt."""
        stored = self.experts(layer, projection)
        if isinstance(stored, torch.Tensor):
            return stored
        rebuilt = stored.rebuild()
        return rebuilt if self.geometry.pool_first(projection) else rebuilt.mT

    def companions(self) -> list[Path]:
        return [self.folder / name for name in COMPANION_FILES if (self.folder / name).is_file()]

    def stamps(self) -> list[tuple[str, int, int, int]]:
        """They change with any of its files, since no write leaves ctime as it is.

        Hashing the weights would take as long as a pass over them.
        """
        files = [self.folder / CONFIG_FILE, *self.store.files, *self.companions()]
        return [
            (str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            for file, status in ((file, file.stat()) for file in files)
        ]

    def copy_companions(self, folder: Path) -> None:
        for file in self.companions():
            with writing(folder / file.name):
                shutil.copyfile(file, folder / file.name)


class PlainCheckpoint(Checkpoint):
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        super().__init__(folder, settings)
        as_modules = f"{self.block(self.moe_layers[0])}.{MODULE_LAYOUT.down}" in self.store
        self._layout = MODULE_LAYOUT if as_modules else self.family.experts
        for layer in self.moe_layers:
            self.store.require(self._layout.shapes(self.block(layer), self.geometry))

    def experts(self, layer: int, projection: str) -> torch.Tensor:
        return self._layout.read(self.store, self.block(layer), projection, self.geometry)
