"""A MoBE checkpoint as the family's own model in transformers, with its experts still factored."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import nn
from transformers import GenerationConfig

from mobe_converters.checkpoints.checkpoint import Checkpoint, DerivedCheckpoint
from mobe_converters.checkpoints.mobe import FactoredCheckpoint, MobeWriter
from mobe_converters.checkpoints.names import CONFIG_FILE, EMBEDDING, OUTPUT_HEAD, matrix_name
from mobe_converters.checkpoints.shards import SINGLE_FILE
from mobe_converters.checkpoints.sources import open_folder
from mobe_converters.cuda_ops import PackedExperts
from mobe_converters.devices import choose_device
from mobe_converters.factoring.factors import Bases, Factors
from mobe_converters.files import scratch_folder, writing
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.layerwise import module_weights
from mobe_converters.stacks import Stack, gathered
from mobe_runtime.errors import MobeError

_OF_THE_HUB = ("revision", "token", "cache_dir", "local_files_only", "force_download")
# transformers' auto classes pass these on, and they change nothing here.
_IDLE = ("config", "adapter_kwargs", "trust_remote_code", "low_cpu_mem_usage", "name_or_path")


class Projection(nn.Module):
    """Of all a layer's experts: whole, or factored."""

    def __init__(
        self, stored: Stack | Factors, pool: nn.Parameter | None, pool_first: bool
    ) -> None:
        super().__init__()
        self.pool, self._pool_first = pool, pool_first
        own = stored.coefficients if isinstance(stored, Factors) else gathered(stored)
        self.own = nn.Parameter(own)
        # Not a buffer, which `to` would round.
        self._usage = stored.bases.usage if isinstance(stored, Factors) else None
        self._activation = stored.bases.activation if isinstance(stored, Factors) else None

    def stored(self) -> torch.Tensor | Factors:
        if self._usage is None or self.pool is None:
            return self.own
        usage = self._usage.to(self.pool.device)
        return Factors(self.own, Bases(self.pool, usage, self._activation))

    def forward(self, inputs: torch.Tensor, expert: int) -> torch.Tensor:
        if not isinstance(stored := self.stored(), Factors):
            return inputs @ stored[expert].mT
        own, rows = stored.coefficients[expert], stored.bases.rows(expert, inputs.dtype)
        return inputs @ rows.mT @ own.mT if self._pool_first else inputs @ own @ rows


class FactoredExperts(nn.ModuleDict):
    """Stands in for transformers' module, and takes its biases under their own names."""

    def __init__(
        self, projections: dict[str, Projection], activate: Callable[..., torch.Tensor]
    ) -> None:
        super().__init__(projections)
        self._activate = activate

    def forward(
        self, hidden: torch.Tensor, chosen: torch.Tensor, routing: torch.Tensor
    ) -> torch.Tensor:
        total, biases = torch.zeros_like(hidden), dict(self.named_parameters(recurse=False))
        for expert in chosen.unique().tolist():
            tokens, slots = torch.where(chosen == expert)
            own = {name: bias[expert] for name, bias in biases.items()}
            gate, up = (self[name](hidden[tokens], expert) for name in ("gate", "up"))
            neurons = self._activate(gate, up, own.get("gate_up_proj_bias", 0))
            output = self["down"](neurons, expert) + own.get("down_proj_bias", 0)
            total = total.index_add(0, tokens, (output * routing[tokens, slots, None]).to(total))
        return total


def _factored(
    checkpoint: Checkpoint, layer: int, pools: dict[str, nn.Parameter]
) -> FactoredExperts:
    """`pools` gains this layer's, so that a shared one is held once."""
    projections = {}
    for projection in PROJECTIONS:
        name, stored, pool = (
            matrix_name(layer, projection),
            checkpoint.experts(layer, projection),
            None,
        )
        if isinstance(stored, Factors):
            owner = checkpoint.factor_shapes[name].owner(name)
            pool = pools.setdefault(owner, nn.Parameter(stored.bases.pool))
        projections[projection] = Projection(
            stored, pool, checkpoint.geometry.pool_first(projection)
        )
    gating = checkpoint.skeleton.get_submodule(f"{checkpoint.block(layer)}.experts")._apply_gate
    joined = checkpoint.module_layout.joined
    return FactoredExperts(projections, lambda gate, up, bias: gating(joined(gate, up) + bias))


def _built(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Any:
    model, pools = checkpoint.new_skeleton(dtype), dict[str, nn.Parameter]()
    packs = device.type == "cuda" and dtype == torch.bfloat16
    for layer in checkpoint.moe_layers:
        model.get_submodule(checkpoint.block(layer)).experts = (
            PackedExperts.of(checkpoint, layer, device)
            if packs
            else _factored(checkpoint, layer, pools).to(device, dtype)
        )
    for place in (None, *checkpoint.layers):
        for name, tensor in module_weights(checkpoint, place, device, dtype, False).items():
            owner, _, attribute = name.rpartition(".")
            held = tensor if name in checkpoint.buffers else nn.Parameter(tensor)
            setattr(model.get_submodule(owner), attribute, held)
    if OUTPUT_HEAD not in checkpoint.shapes:
        model.lm_head.weight = model.get_parameter(EMBEDDING)
    return model.to(device)


class _Loaded(DerivedCheckpoint):
    """With whatever has changed in the model since."""

    def __init__(self, base: Checkpoint, model: Any) -> None:
        super().__init__(base)
        self._base, self._model, self._tensors = base, model, model.state_dict()

    def tensor(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._tensors[name]
        return tensor

    def experts(self, layer: int, projection: str) -> Stack | Factors:
        module = self._model.get_submodule(self.block(layer)).experts
        if isinstance(module, PackedExperts):
            return self._base.experts(layer, projection)
        stored: torch.Tensor | Factors = module[projection].stored()
        return stored


@torch.no_grad()
def _save(
    checkpoint: FactoredCheckpoint, model: Any, save_directory: str | os.PathLike[str]
) -> None:
    folder, loaded = Path(save_directory).expanduser(), _Loaded(checkpoint, model)
    if (folder / SINGLE_FILE).exists():
        raise MobeError(f"{folder} holds another model's {SINGLE_FILE}. Choose another folder.")
    with scratch_folder(folder / ".partial") as scratch, writing(folder):
        writer = MobeWriter(loaded, scratch, checkpoint.factor_shapes)
        for layer in checkpoint.layers:
            writer.write_layer(layer, {})
        writer.finish(checkpoint.record)
        model.generation_config.save_pretrained(scratch)
        for file in sorted(scratch.iterdir(), key=lambda file: file.name == CONFIG_FILE):
            file.replace(folder / file.name)


def load_pretrained(
    name: str | os.PathLike[str], dtype: Any = None, device_map: Any = None, **options: Any
) -> Any:
    """`device_map` names one device, or is "auto"."""
    given = {k: v for k, v in options.items() if v and not k.startswith("_") and k not in _IDLE}
    dtype = given.pop("torch_dtype", dtype)
    if unknown := given.keys() - _OF_THE_HUB:
        raise MobeError(f"A MoBE checkpoint does not take {', '.join(sorted(unknown))}.")
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = Path(snapshot_download(os.fspath(name), **given))
    checkpoint = open_folder(folder)
    assert isinstance(checkpoint, FactoredCheckpoint)
    if isinstance(dtype, str):
        dtype = None if dtype == "auto" else getattr(torch, dtype)
    device = choose_device(None if device_map == "auto" else str(device_map or "cpu"))
    model = _built(checkpoint, device, dtype or checkpoint.dtype)
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    model.save_pretrained = partial(_save, checkpoint, model)
    return model
