from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from mobe_converters.factoring.factors import FactorShape
from mobe_converters.factoring.fit import fit_bases
from mobe_converters.factoring.gating import SILU_GATING
from mobe_converters.factoring.joint import Joint
from mobe_converters.factoring.layer import ExpertLayer
from mobe_converters.factoring.metric import (
    Trace,
    first_order_costs,
    measure_metrics,
    uniform_metric,
)
from mobe_converters.factoring.problem import Problem
from mobe_converters.factoring.solve import moment_of
from mobe_converters.geometry import PROJECTIONS, Geometry
from mobe_converters.options import ACTIVATIONS
from mobe_converters.planning.prices import expert_prices
from mobe_converters.stacks import Room

CPU = torch.device("cpu")
NARROW, WIDE = Geometry(8, 2, hidden=48, width=16), Geometry(8, 2, hidden=16, width=48)
SHAPE = FactorShape(block=4, rank_blocks=4, pool_blocks=8)
UNDAMPED = {
    "_HIDDEN_DAMPING": 1e-3,
    "_NEURON_DAMPING": 1e-3,
    "_NEURON_CORRELATION": 1.0,
    "_TEMPERING": 1.0,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fit(matrices, metric, steps=60, shape=SHAPE):
    problem, generator = Problem.of(matrices, metric, Room()), torch.Generator().manual_seed(0)
    (bases,) = fit_bases(Joint.of(problem), shape, steps, generator, torch.float32)
    return problem.complete(bases)


def rebuilt(result, geometry):
    """[experts, width, hidden]"""
    matrices = result.factors.rebuild()
    return matrices if geometry.pool_along_hidden else matrices.mT


def random_layer(geometry, tokens=6000, routed=None):
    """Inputs and gradients with a few strong directions, as real ones have."""

    def uneven():
        rotation = torch.linalg.qr(torch.randn(geometry.hidden, geometry.hidden)).Q
        sizes = 1 / torch.arange(1, geometry.hidden + 1) ** 0.7
        return torch.randn(tokens, geometry.hidden) * sizes @ rotation

    experts = torch.rand(tokens, routed or geometry.experts).topk(geometry.top_k).indices
    trace = Trace(uneven(), experts, torch.rand(experts.shape), uneven(), torch.zeros(tokens))
    return trace, {name: torch.randn(geometry.shape(name)) for name in PROJECTIONS}


def first_order_cost(trace, matrices, name, error):
    """By autograd: half the mean square of what `error`, [experts, width, hidden], does to loss."""
    effects = torch.zeros(len(trace.hidden))
    for expert, change in enumerate(error.mT if name == "down" else error):
        tokens, slots = torch.where(trace.experts == expert)

        def output(matrix, expert=expert, hidden=trace.hidden[tokens]):
            own = {key: stack[expert] for key, stack in matrices.items()} | {name: matrix}
            neurons = functional.silu(hidden @ own["gate"].T) * (hidden @ own["up"].T)
            return neurons @ own["down"].T

        _, moved = torch.autograd.functional.jvp(output, matrices[name][expert], change)
        effects[tokens] += (moved * trace.gradient[tokens]).sum(1) * trace.weights[tokens, slots]
    return float(effects.square().mean() / 2)


@pytest.mark.parametrize("geometry", [NARROW, WIDE])
@pytest.mark.parametrize("name", PROJECTIONS)
def test_the_loss_predicts_the_effect_on_the_output_and_calibration_lowers_it(
    geometry, name, monkeypatch
):
    trace, matrices = random_layer(geometry)
    target = matrices[name].mT if name == "down" else matrices[name]

    def metric():
        return measure_metrics(trace, matrices, torch.float32, SILU_GATING, Room())[name]

    def cost(result):
        return first_order_cost(trace, matrices, name, rebuilt(result, geometry) - target)

    blind = fit(target, uniform_metric(geometry, CPU, torch.float32))
    assert cost(fit(target, metric())) < 0.9 * cost(blind)

    # Damping makes the loss err high on purpose, so the prediction is checked without it.
    for constant, value in UNDAMPED.items():
        monkeypatch.setattr(f"mobe_converters.factoring.metric.{constant}", value)
    undamped = fit(target, metric())
    assert undamped.loss == pytest.approx(cost(undamped), rel=0.25)


@pytest.mark.parametrize("name", PROJECTIONS)
def test_first_order_costs_equal_autograd(name):
    trace, matrices = random_layer(NARROW)
    error = torch.randn(NARROW.shape("gate"))
    cost = first_order_costs(trace, matrices, {name: error}, torch.float32)[name]
    # Less the cap on the largest thousandth.
    assert 0.9 < cost / first_order_cost(trace, matrices, name, error) <= 1


@pytest.mark.parametrize("geometry", [NARROW, WIDE])
def test_restoring_gives_back_the_output_that_least_squares_loses(geometry):
    trace, matrices = random_layer(geometry)
    shared = torch.linalg.qr(torch.randn(8, 16, 16)).Q @ torch.randn(16, 48)
    matrices["up"] = matrices["up"] / 3 + (shared if geometry.pool_along_hidden else shared.mT)
    metric = measure_metrics(trace, matrices, torch.float32, SILU_GATING, Room())["up"]
    target = matrices["up"]
    weighted = metric.neuron @ target @ metric.colour @ metric.hidden @ metric.colour

    def shrinkage(metric):
        fitted = rebuilt(fit(target, metric), geometry)
        return float(1 - (fitted * weighted).sum() / (target * weighted).sum())

    assert abs(shrinkage(metric)) < 0.5 * shrinkage(replace(metric, restoring=0.0))


def test_coefficients_take_no_rounding_from_a_bf16_fit():
    # Restoring inverts a matrix that bf16 can leave nearly singular, which ruins the odd expert.
    trace, matrices = random_layer(NARROW)
    narrow = measure_metrics(trace, matrices, torch.bfloat16, SILU_GATING, Room())["gate"]
    wide = replace(
        narrow, hidden=narrow.hidden.float(), neuron=narrow.neuron.float(), dtype=torch.float32
    )
    factors = fit(matrices["gate"], narrow, steps=3).factors
    exact = Problem.of(matrices["gate"], wide, Room()).complete(factors.bases).factors
    torch.testing.assert_close(factors.coefficients, exact.coefficients)


def test_a_price_counts_text_that_the_rough_fit_has_not_seen():
    trace, matrices = random_layer(NARROW, tokens=1000)
    trace.hidden[:, 8:] = 0  # few enough directions for one basis to hold
    familiar = expert_prices(ExpertLayer(NARROW, matrices, trace, torch.float32), SHAPE.rank)
    trace.hidden[600:] = trace.hidden[600:].roll(8, 1)
    novel = expert_prices(ExpertLayer(NARROW, matrices, trace, torch.float32), SHAPE.rank)
    assert novel["up"].factoring > 10 * familiar["up"].factoring


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("geometry", [NARROW, WIDE])
def test_the_reported_error_is_the_true_one_and_beats_one_shared_svd(geometry, dtype):
    matrices = torch.randn(geometry.shape("gate"))
    metric = uniform_metric(geometry, CPU, dtype)
    result = fit(matrices, metric)

    error = (rebuilt(result, geometry) - matrices).square().sum() / matrices.square().sum()
    assert result.relative_error == pytest.approx(float(error), rel=0.02)
    stacked = (matrices if geometry.pool_along_hidden else matrices.mT).flatten(0, 1)
    energies = torch.linalg.svdvals(stacked).square()
    tail = float(energies[SHAPE.rank :].sum())
    rough = Problem.of(matrices, metric, Room()).rough_error(SHAPE.rank, Room()).float()
    assert float(rough.square().sum()) == pytest.approx(tail, rel=0.02)
    assert result.loss < 0.9 * tail


def test_experts_that_share_one_basis_are_recovered():
    matrices = torch.randn(8, 16, 16) @ torch.randn(16, 48)
    assert fit(matrices, uniform_metric(NARROW, CPU, torch.float32)).relative_error < 1e-3


def test_an_expert_that_saw_no_text_is_still_fitted():
    trace, matrices = random_layer(NARROW, tokens=40, routed=6)
    metric = measure_metrics(trace, matrices, torch.bfloat16, SILU_GATING, Room())["up"]
    errors = (rebuilt(fit(matrices["up"], metric), NARROW) - matrices["up"]).square().sum((1, 2))
    assert (errors[6:] < matrices["up"][6:].square().sum((1, 2))).all()


def test_all_zero_matrices_and_gradients_give_zeros():
    trace, matrices = random_layer(NARROW, tokens=40)
    trace.gradient.zero_()
    matrices["up"].zero_()
    metric = measure_metrics(trace, matrices, torch.float32, SILU_GATING, Room())["up"]
    assert not fit(matrices["up"], metric, steps=3).factors.rebuild().any()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("geometry", [NARROW, WIDE])
def test_the_mix_form_beats_one_basis_and_reports_its_true_error(geometry, activation):
    matrices = torch.randn(geometry.shape("gate"))
    metric = uniform_metric(geometry, CPU, torch.float32)
    result = fit(matrices, metric, shape=replace(SHAPE, activation=activation))
    error = float((rebuilt(result, geometry) - matrices).square().sum())
    assert result.loss == pytest.approx(error, rel=0.01)
    assert error < 0.9 * float(
        Problem.of(matrices, metric, Room()).rough_error(SHAPE.rank, Room()).square().sum()
    )
    weights = result.factors.bases.usage
    assert (weights >= 0).all() and torch.allclose(weights.sum(1), torch.ones(8))


@pytest.mark.parametrize("activation", [None, "tanh"])
@pytest.mark.parametrize("geometry", [NARROW, WIDE])
def test_steps_on_a_shared_pool_lower_every_layers_loss(geometry, activation):
    layers = [ExpertLayer(geometry, *random_layer(geometry)[::-1], torch.float32) for _ in range(3)]
    problems = [layer.problem("up") for layer in layers]
    joint, shape = Joint.of(*problems), FactorShape(4, 4, 24, activation)

    def losses(steps):
        bases = fit_bases(joint, shape, steps, torch.Generator().manual_seed(0), torch.float32)
        assert all(each.pool is bases[0].pool for each in bases)
        return torch.tensor([p.complete(b).loss for p, b in zip(problems, bases, strict=True)])

    assert (losses(40) < 0.7 * losses(0)).all()


@pytest.mark.parametrize("size", [40, 256, 600])
def test_a_moment_made_in_strips_is_the_whole_product(size):
    vectors = torch.randn(700, size)
    exact = vectors.double().mT @ vectors.double()
    torch.testing.assert_close(moment_of(vectors).double(), exact, rtol=1e-5, atol=1e-3)
