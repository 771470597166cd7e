"""What factoring or rounding each matrix would cost, in one measure for the whole model."""

from dataclasses import dataclass

import torch

from mobe_converters.factoring.layer import ExpertLayer
from mobe_converters.factoring.metric import LinearMetric, first_order_costs
from mobe_converters.geometry import PROJECTIONS, Geometry
from mobe_converters.options import EFFORTS
from mobe_converters.quantising.experts import weighting
from mobe_converters.quantising.rounding import Weighting, loss_per_distortion
from mobe_converters.stacks import Stack

_PRICING_TOKENS = 10_240  # for each expert, at most
_FITTED_SHARE = 0.6  # of those; the rest judge the fit
_SAMPLED_EXPERTS = 8  # experts differ mostly by their scales, which are known for all


@dataclass(frozen=True)
class Price:
    """In nats of KL a token, to first order. With no calibration, in shares of a matrix."""

    rounding: float  # for each unit of a width's distortion
    factoring: float = 0.0  # of a rough fit with one basis


def _most_tokens(geometry: Geometry) -> int:
    return _PRICING_TOKENS * geometry.experts // geometry.top_k


def rough_tokens(geometry: Geometry, tokens: int) -> int:
    """Of so many, those that the rough fit sees."""
    return int(_FITTED_SHARE * min(tokens, _most_tokens(geometry)))


def expert_prices(layer: ExpertLayer, rank: int | None) -> dict[str, Price]:
    """A rough fit is judged on tokens that it has not seen. None prices only rounding.

    The fit's own loss is a poorer guide: it understates the first and the last layers.
    """
    geometry, trace = layer.geometry, layer.trace
    tokens = min(len(trace.hidden), _most_tokens(geometry)) if trace else 0
    fitted = rough_tokens(geometry, tokens)
    seen = layer.on_tokens(slice(fitted))
    errors = {}
    if rank:
        errors = {name: seen.problem(name).rough_error(rank, layer.room) for name in PROJECTIONS}
    if not trace:
        return {
            name: Price(1.0, _energy(errors[name]) / (_energy(stack) + 1e-30) if rank else 0.0)
            for name, stack in layer.matrices.items()
        }
    factoring = dict.fromkeys(PROJECTIONS, 0.0)
    if errors:
        unseen = trace.part(slice(fitted, tokens))
        factoring = first_order_costs(unseen, layer.matrices, errors, layer.dtype, layer.gating)
    prices, sampled = {}, range(0, geometry.experts, max(1, geometry.experts // _SAMPLED_EXPERTS))
    for name, metric in seen.metrics.items():
        stack, whole, scale = layer.matrices[name], weighting(metric, name), metric.scale[sampled]
        ones = (slice(expert, expert + 1) for expert in sampled)
        losses = torch.cat([loss_per_distortion(stack[one], whole.of(one)) for one in ones])
        rounding = losses @ (scale / scale.sum()) * metric.scale.sum()
        prices[name] = Price(float(rounding), factoring[name])
    return prices


def _energy(stack: Stack) -> float:
    return sum(float(matrix.float().square().sum()) for matrix in stack)


def linear_price(weight: torch.Tensor, metric: LinearMetric | None) -> Price:
    if metric is None:
        return Price(1.0)
    weights = weight.to(metric.scale.device)[None]
    losses = loss_per_distortion(weights, Weighting(metric.inputs, metric.outputs))
    return Price(float(losses @ metric.scale))


def fit_loss(geometry: Geometry, priced_tokens: int, fitted_tokens: int, steps: int) -> float:
    """What other amounts of text and steps do to a fit's loss beside its price.

    It is 1 for the standard effort on Granite, where the curves were measured.
    """

    def overfitting(tokens: float) -> float:
        """By the tokens that an expert sees for each of the hidden dimensions."""
        return 1 + 4 * geometry.experts * geometry.hidden / (tokens * geometry.top_k)

    ratio = 1.0
    if priced_tokens:
        rough = rough_tokens(geometry, priced_tokens)
        ratio = 1.19 * overfitting(fitted_tokens) / overfitting(rough) ** 0.65
    return float(ratio * (EFFORTS["standard"].steps / steps) ** 0.18)
