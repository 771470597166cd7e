"""What a model family declares about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal

from mobe_converters.checkpoints.layouts import NAMED_EXPERTS, ExpertLayout

Settings = dict[str, Any]  # a parsed config.json


@dataclass(frozen=True)
class Routing:
    """How a router's logits become a token's experts and their weights."""

    # With "margin", each pick in turn gets a softmax over the logits that are close to it.
    scores: Literal["softmax", "sigmoid", "margin"] = "softmax"
    renormalise: bool = True
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    group_leaders: int = 1  # a group's score is the sum of so many of its best
    margin: float = 0.0


@dataclass(frozen=True)
class Decoder:
    """Where a family departs from a plain pre-norm decoder with rotary, grouped attention.

    The builder sees much in the tensors, which needs no entry: biases, kinds of norm, query and key
    norms, latent attention, sinks, dense layers and shared experts.
    """

    routing: Routing = Routing()
    windows: Callable[[int], int | None] = lambda layer: None
    interleaved_rotary: bool = False
    rotary_scales: tuple[float, float] | None = None  # LongRoPE's, for short and long texts
    attention_limit: float | None = None  # on the size of queries, keys and values
    clamped_gating: tuple[float, float] | None = None  # the sigmoid's slope, and the limit
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0


def renaming(changes: Mapping[str, str]) -> Callable[[str], str]:
    return lambda name: reduce(lambda text, change: text.replace(*change), changes.items(), name)


def windows_by_type(config: Any) -> Callable[[int], int | None]:
    kinds = config.layer_types
    return lambda layer: config.sliding_window if kinds[layer] == "sliding_attention" else None


@dataclass(frozen=True)
class Family:
    model_type: str
    decoder: Callable[[Any], Decoder] | None  # from transformers' config; None cannot be exported
    block: str = "mlp"  # the feed-forward module, under a layer
    router: str = "gate"  # under the block
    experts: ExpertLayout | None = NAMED_EXPERTS  # as published; None is as the modules hold them
    # From a tensor's name in the modules. Tensors that get one name are published as one.
    published_name: Callable[[str], str] = str
    # The settings that must be absent or have one of these values, since nothing implements others.
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    # For a family that transformers lacks: the settings of one that it has.
    hosted: Callable[[Settings], Settings] | None = None
    adapt: Callable[[Any], None] = lambda model: None  # changes transformers' modules
