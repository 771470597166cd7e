"""All that a model's config tells: its family, its modules and the shapes of its tensors."""

import copy
import math
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from mobe_converters.checkpoints.encodings import Shape, scale_block
from mobe_converters.checkpoints.layouts import ExpertLayout, FusedExperts
from mobe_converters.checkpoints.names import (
    CONFIG_FILE,
    EMBEDDING,
    OUTPUT_HEAD,
    layer_of,
    layer_prefix,
)
from mobe_converters.factoring.factors import FactorShape
from mobe_converters.families import SUPPORTED, find_family
from mobe_converters.families.declaration import Decoder, Settings
from mobe_converters.families.undeclared import published_family
from mobe_converters.geometry import Geometry
from mobe_runtime.errors import MobeError

_MOST_LAYERS = 1024  # building the modules of many more would take minutes
_ROUTED = (".experts.gate_up_proj", ".experts.down_proj")


class Architecture:
    is_factored = False

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder, self.config_path = folder, folder / CONFIG_FILE
        self.settings = settings  # the plain model's config.json
        self.family = find_family(settings, self.config_path)
        self.scale_block = scale_block(settings, self.config_path)
        self.factor_shapes: dict[str, FactorShape] = {}  # by the matrix's name
        try:
            self._build()
        except Exception as error:  # transformers has no one type for a bad setting
            cause = " ".join(str(error).split())
            raise MobeError(f"{self.config_path} is not a valid config: {cause}") from error
        self.layers = range(self.config.num_hidden_layers)
        try:
            self._read_modules()
        except (AttributeError, KeyError, ValueError) as error:
            raise MobeError(
                f"{self.config_path}: the family {self.family.model_type!r} is not supported: "
                f"{error}. {SUPPORTED}"
            ) from error
        self._require_routable()

    def _build(self) -> None:
        settings = {k: v for k, v in self.settings.items() if k != "quantization_config"}
        if settings.get("num_hidden_layers", 0) > _MOST_LAYERS:
            raise ValueError(f"num_hidden_layers is above {_MOST_LAYERS}.")
        hosted = self.family.hosted
        self.config = AutoConfig.for_model(
            **copy.deepcopy(hosted(settings) if hosted else settings)
        )
        self.decoder = self.family.decoder(self.config) if self.family.decoder else Decoder()
        self.skeleton = self.new_skeleton()

    def _read_modules(self) -> None:
        found = {
            name: module
            for name, module in self.skeleton.named_modules()
            if hasattr(module, "is_concatenated")
        }
        if not found and self.family.decoder:
            raise MobeError(f"{self.config_path} describes a dense model: no layer has experts.")
        if not found:
            raise ValueError("it has no experts on transformers' common interface")
        # A tied output head is not among them.
        parameters = {name: tuple(value.shape) for name, value in self.skeleton.named_parameters()}
        saved = self.skeleton.state_dict().keys()
        self.buffers = {k: tuple(v.shape) for k, v in self.skeleton.named_buffers() if k in saved}
        self.original_parameters = sum(map(math.prod, parameters.values()))
        self.shapes = {
            k: v for k, v in parameters.items() if not k.endswith(_ROUTED)
        } | self.buffers
        self.moe_layers = [layer for name in found if (layer := layer_of(name)) is not None]
        first, self.experts_module = next(iter(found.items()))
        if len(self.moe_layers) < len(found) or EMBEDDING not in self.shapes:
            raise ValueError("its modules lack the usual names")
        self._read_experts(first.removesuffix(".experts"), parameters)

    def _read_experts(self, block: str, parameters: dict[str, Shape]) -> None:
        module = self.experts_module
        if not module.has_gate or module.has_post_expert_norm:
            raise ValueError("its experts are not just a gate, an up and a down matrix")
        self.module_layout = FusedExperts(
            interleaved=not module.is_concatenated, transposed=module.is_transposed
        )
        experts, *sides = module.down_proj.shape
        hidden, width = sides[::-1] if module.is_transposed else sides
        parts = self.skeleton.get_submodule(block).modules()
        top_k = next((part.top_k for part in parts if hasattr(part, "top_k")), None)
        self.geometry = Geometry(experts, top_k or self.config.num_experts_per_tok, hidden, width)
        self.family = replace(self.family, block=block.split(".", 3)[-1])
        for layer in self.moe_layers:
            wanted = self.module_layout.shapes(self.block(layer), self.geometry)
            if hidden != self.config.hidden_size or not wanted.items() <= parameters.items():
                raise ValueError("its experts lack the usual names or shapes")
        if not self.family.decoder:
            self.family = published_family(self.family, self.skeleton, block, self.geometry)

    def _require_routable(self) -> None:
        routing, experts = self.decoder.routing, self.geometry.experts
        if not 1 <= routing.kept_groups <= routing.groups or experts % routing.groups:
            raise MobeError(
                f"{self.config_path}: n_group must divide the number of experts, and topk_group "
                "must be from 1 to n_group."
            )
        most = experts // routing.groups * routing.kept_groups
        if not 1 <= self.geometry.top_k <= most:
            raise MobeError(f"{self.config_path}: num_experts_per_tok must be from 1 to {most}.")

    def new_skeleton(self, dtype: torch.dtype = torch.float32, experts: str = "eager") -> Any:
        """transformers' own model for this config, with no weights."""
        config = copy.deepcopy(self.config)
        config.output_router_logits = False
        model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        has_sdpa = model_class._supports_sdpa
        with torch.device("meta"):
            # A config may name code of its own, or kernels on the hub. These settings overrule it.
            model = AutoModelForCausalLM.from_config(
                config,
                dtype=dtype,
                trust_remote_code=False,
                attn_implementation="sdpa" if has_sdpa else "eager",
                experts_implementation=experts,
            )
        if rotary := getattr(model.model, "rotary_emb", None):
            model.model.rotary_emb = type(rotary)(rotary.config)
        self.family.adapt(model)
        return model.eval().requires_grad_(False)

    @property
    def parameters(self) -> int:
        saved = sum(shape.saving(self.geometry) for shape in self.factor_shapes.values())
        return self.original_parameters - round(saved)

    @property
    def is_quantised(self) -> bool:
        return bool(self.settings.get("quantization_config"))

    @property
    def head_name(self) -> str:
        return OUTPUT_HEAD if OUTPUT_HEAD in self.shapes else EMBEDDING

    @property
    def published_layout(self) -> ExpertLayout:
        return self.family.experts or self.module_layout

    def block(self, layer: int) -> str:
        return f"{layer_prefix(layer)}.{self.family.block}"

    def published_block(self, layer: int) -> str:
        return self.family.published_name(f"{self.block(layer)}.").removesuffix(".")

    def names(self, layer: int | None) -> list[str]:
        """A layer's tensors but for its routed matrices; for None, those outside the layers."""
        return [name for name in self.shapes if layer_of(name) == layer]

    @cached_property
    def published(self) -> dict[str, list[str]]:
        """Each published tensor, with those whose rows it holds: nearly always just one."""
        groups = defaultdict(list)
        for name in self.shapes:
            groups[self.family.published_name(name)].append(name)
        return dict(groups)

    def shard_name(self, layer: int | None) -> str:
        """The file in which our writers put `names(layer)`."""
        number = 1 if layer is None else layer + 2
        return f"model-{number:05d}-of-{len(self.layers) + 1:05d}.safetensors"
