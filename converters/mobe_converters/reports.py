"""What the commands return. `--json` prints these fields."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Agreement:
    """Of a model with a reference, on the same text."""

    tokens: int
    kl: float  # mean, in nats a token
    top1: float  # the share of positions with the same likeliest token
    logit_error: float  # each position's largest difference over its range; the median
    perplexity: float
    reference_perplexity: float


@dataclass(frozen=True)
class RoutingShift:
    layer: int
    changed: float  # the share of the original's choices of an expert that are no longer made
    usage: float  # the share of the layer's load that has moved: total variation distance


@dataclass(frozen=True)
class Evaluation:
    quality: Agreement
    routing: list[RoutingShift]


@dataclass(frozen=True)
class Report:
    output: str
    source_bytes: int
    output_bytes: int
    original_parameters: int
    parameters: int
    reduction: float
    precision: str | None = None  # of an ONNX file
    parity: Agreement | None = None  # of the ONNX file with the checkpoint that it holds
    quality: Agreement | None = None  # of the ONNX file with the original model
