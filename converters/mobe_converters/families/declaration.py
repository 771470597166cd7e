"""What a model family declares about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mobe_converters.checkpoints.layouts import ExpertLayout


@dataclass(frozen=True)
class Decoder:
    """Where a family departs from a plain pre-norm decoder with rotary, grouped attention.

    Biases, query and key norms, and dense layers need no entry: the builder sees their tensors.
    """

    expert_width: int
    renormalise_routing: bool = True
    attention_scale: float | None = None  # None is 1 / sqrt(head size)
    sliding_window: int | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0


@dataclass(frozen=True)
class Family:
    model_type: str
    block: str  # the feed-forward module, under a layer
    router: str  # under the block
    experts: ExpertLayout  # as published
    decoder: Callable[[Any], Decoder]  # from transformers' config
    # Endings of tensor names in transformers' modules, and as published.
    published_names: Mapping[str, str] = field(default_factory=dict)
