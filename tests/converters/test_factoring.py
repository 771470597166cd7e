import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from mobe_converters.factoring.factors import FactorShape
from mobe_converters.factoring.fit import Problem
from mobe_converters.factoring.metric import Trace, measure_metrics, uniform_metric
from mobe_converters.factoring.plan import TOLERANCE, Budget
from mobe_converters.geometry import PROJECTIONS, Geometry
from mobe_runtime import MobeError

CPU = torch.device("cpu")
NARROW, WIDE = Geometry(8, 2, hidden=48, width=16), Geometry(8, 2, hidden=16, width=48)
SHAPE = FactorShape(block=4, rank_blocks=4, pool_blocks=8)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fit(matrices, metric, steps=60, shape=SHAPE):
    return Problem(matrices, metric).fit(
        shape, steps, torch.Generator().manual_seed(0), torch.float32
    )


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
    trace = Trace(uneven(), experts, torch.rand(experts.shape), uneven())
    return trace, {name: torch.randn(geometry.shape(name)) for name in PROJECTIONS}


def first_order_cost(trace, matrices, name, error):
    """Half the mean square of what `error` does to each token's loss, expert by expert."""
    cost = 0.0
    for expert in range(len(error)):
        tokens, slots = torch.where(trace.experts == expert)

        def output(matrix, expert=expert, hidden=trace.hidden[tokens]):
            own = {key: stack[expert] for key, stack in matrices.items()} | {name: matrix}
            neurons = functional.silu(hidden @ own["gate"].T) * (hidden @ own["up"].T)
            return neurons @ own["down"].T

        _, change = torch.autograd.functional.jvp(output, matrices[name][expert], error[expert])
        effect = (change * trace.gradient[tokens]).sum(1) * trace.weights[tokens, slots]
        cost += float(effect.square().sum())
    return cost / (2 * len(trace.hidden))


@pytest.mark.parametrize("geometry", [NARROW, WIDE])
@pytest.mark.parametrize("name", PROJECTIONS)
def test_the_loss_predicts_the_effect_on_the_output_and_calibration_lowers_it(geometry, name):
    trace, matrices = random_layer(geometry)
    target = matrices[name].mT if name == "down" else matrices[name]
    calibrated = fit(target, measure_metrics(trace, matrices, [name], torch.float32)[name])
    blind = fit(target, uniform_metric(geometry, CPU, torch.float32))

    def cost(result):
        error = rebuilt(result, geometry) - target
        return first_order_cost(trace, matrices, name, error.mT if name == "down" else error)

    # The metric is damped, so it errs high.
    assert 0.8 < calibrated.loss / cost(calibrated) < 2.5
    assert cost(calibrated) < 0.9 * cost(blind)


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
    assert Problem(matrices, metric).rough_loss(SHAPE.rank) == pytest.approx(tail, rel=0.02)
    assert result.loss < 0.9 * tail


def test_experts_that_share_one_basis_are_recovered():
    matrices = torch.randn(8, 16, 16) @ torch.randn(16, 48)
    assert fit(matrices, uniform_metric(NARROW, CPU, torch.float32)).relative_error < 1e-3


def test_an_expert_that_saw_no_text_is_still_fitted():
    trace, matrices = random_layer(NARROW, tokens=40, routed=6)
    metric = measure_metrics(trace, matrices, ["up"], torch.bfloat16)["up"]
    errors = (rebuilt(fit(matrices["up"], metric), NARROW) - matrices["up"]).square().sum((1, 2))
    assert (errors[6:] < matrices["up"][6:].square().sum((1, 2))).all()


def test_all_zero_matrices_and_gradients_give_zeros():
    trace, matrices = random_layer(NARROW, tokens=40)
    trace.gradient.zero_()
    matrices["up"].zero_()
    metric = measure_metrics(trace, matrices, ["up"], torch.float32)["up"]
    assert not fit(matrices["up"], metric, steps=3).factors.rebuild().any()


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    geometry=st.builds(
        Geometry, st.integers(4, 64), st.just(2), st.integers(16, 1500), st.integers(16, 1500)
    ),
    layers=st.integers(1, 8),
    reduction=st.floats(0.001, 0.45),
    random=st.randoms(use_true_random=False),
)
def test_a_plan_meets_the_reduction_and_spares_costly_matrices(geometry, layers, reduction, random):
    losses = {
        (layer, name): random.uniform(0.01, 9) for layer in range(layers) for name in PROJECTIONS
    }
    parameters = int(1.1 * len(losses) * geometry.parameters)
    try:
        plan = Budget(geometry, len(losses), parameters, reduction).plan(losses)
    except MobeError:
        assume(False)
    savings = {key: plan[key].saving(geometry) if key in plan else 0 for key in losses}
    assert sum(savings.values()) / parameters == pytest.approx(reduction, abs=TOLERANCE)
    assert all(savings[key] > 0 for key in plan)
    whole = [losses[key] for key in losses if key not in plan]
    assert all(losses[key] <= loss for key in plan for loss in whole)


def test_too_large_a_reduction_is_told_what_the_model_allows():
    granite = Geometry(32, 8, hidden=1024, width=512)
    # One basis leaves 17/32 of each of the 72 matrices.
    with pytest.raises(MobeError, match=r"--reduction 0\.5 .* 0\.424"):
        Budget(granite, 72, 1_334_628_352, 0.5)
