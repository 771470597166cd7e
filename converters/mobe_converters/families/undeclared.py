"""Any other family on transformers' common experts interface. Its modules tell us all we need."""

from dataclasses import replace
from typing import Any

from transformers.core_model_loading import revert_weight_conversion

from mobe_converters.checkpoints.layouts import GRANITE_EXPERTS, NAMED_EXPERTS, NUMBERED_EXPERTS
from mobe_converters.families.declaration import Family
from mobe_converters.geometry import Geometry


def published_family(family: Family, skeleton: Any, block: str, geometry: Geometry) -> Family:
    """With the names that transformers would save. `block` is the full name of a MoE block."""
    tensors = skeleton.state_dict()
    others = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    saved = {
        id(tensor): name for name, tensor in revert_weight_conversion(skeleton, others).items()
    }
    if split := [name for name, tensor in others.items() if id(tensor) not in saved]:
        raise ValueError(f"its checkpoints do not store {split[0]} as one tensor")
    names = {name: saved[id(tensor)] for name, tensor in others.items()}

    own = {name: tensor for name, tensor in tensors.items() if name.startswith(f"{block}.experts.")}
    stored = set(revert_weight_conversion(skeleton, own))
    published = ".".join(min(stored).split(".")[: block.count(".") + 1])
    layouts = (NAMED_EXPERTS, NUMBERED_EXPERTS, GRANITE_EXPERTS)
    layout = next(
        (each for each in layouts if set(each.shapes(published, geometry)) == stored), None
    )
    change = f".{family.block}.", f".{published.split('.', 3)[3]}."
    return replace(
        family, experts=layout, published_name=lambda name: names.get(name) or name.replace(*change)
    )
