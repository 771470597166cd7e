import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mobe_converters.factoring.factors import Bases, Factors
from mobe_converters.quantising.experts import (
    Weightings,
    pool_metric,
    restored_gate,
    round_coefficients,
    round_pool,
)
from mobe_converters.quantising.grid import WIDTHS, grid
from mobe_converters.quantising.rounding import Weighting, loss_per_distortion, round_matrices
from mobe_converters.stacks import Room

# For a unit Gaussian, from Max, "Quantizing for minimum distortion" (1960).
LEAST_DISTORTION = {2: 0.1175, 3: 0.03454, 4: 0.009497, 5: 0.002499}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def covariances(count, size):
    """With a few strong directions, as real ones have."""
    axes = torch.linalg.qr(torch.randn(count, size, size)).Q
    return axes / torch.arange(1, size + 1) @ axes.mT


def loss(error, weighting):
    return float(((weighting.outputs @ error) * (error @ weighting.inputs)).sum())


def rounding_error(matrices, bits, weighting=None):
    values = round_matrices(matrices, bits, weighting).values()
    return values[:, : matrices.shape[1], : matrices.shape[2]] - matrices


@pytest.mark.parametrize("bits", LEAST_DISTORTION)
def test_the_levels_are_the_best_for_a_gaussian(bits):
    assert grid(bits).distortion == pytest.approx(LEAST_DISTORTION[bits], rel=0.015)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(20, 70), st.integers(64, 600)),
    bits=st.sampled_from(WIDTHS),
    size=st.sampled_from([1e-3, 1, 300]),
    tails=st.sampled_from([3.0, 1000.0]),
)
def test_any_matrix_rounds_as_well_as_a_gaussian_one(shape, bits, size, tails):
    torch.manual_seed(0)
    matrices = size * torch.distributions.StudentT(tails).sample(shape)
    share = rounding_error(matrices, bits).square().sum() / matrices.square().sum()
    assert share < 1.25 * grid(bits).distortion


@pytest.mark.parametrize("bits", [2, 3, 4, 6])
def test_each_side_of_the_feedback_lowers_the_loss_as_predicted(bits):
    matrices = torch.randn(2, 200, 300) * torch.rand(2, 200, 1).add(0.5)
    both = Weighting(covariances(2, 300), covariances(2, 200))
    plain, columns, full = (
        loss(rounding_error(matrices, bits, weighting), both)
        for weighting in (None, Weighting(both.inputs), both)
    )
    assert full < 0.8 * columns and columns < 0.7 * plain
    predicted = float(loss_per_distortion(matrices, both).sum()) * grid(bits).distortion
    assert full == pytest.approx(predicted, rel=0.25)


@pytest.mark.parametrize("pool_first", [True, False])
@pytest.mark.parametrize("activation", [None, "tanh"])
def test_coefficients_make_up_for_the_rounding_of_the_pool(pool_first, activation):
    usage = torch.rand(3, 2) if activation else torch.tensor([[0, 1], [2, 1], [0, 3]])
    factors = Factors(torch.randn(3, 64, 64), Bases(torch.randn(4, 32, 128), usage, activation))
    long, short = covariances(3, 128), covariances(3, 64)
    whole = Weightings(long, short) if pool_first else Weightings(short, long)
    pool = round_pool(
        factors, pool_first, 3, *pool_metric(factors, pool_first, whole, torch.ones(3))
    )
    rounded = round_coefficients(factors, pool_first, 8, whole, pool, Room()), pool
    own, pool = (each.values() if pool_first else each.values().mT for each in rounded)

    def cost(coefficients):
        error = (
            Factors(coefficients, Bases(pool.unflatten(0, (4, 32)), usage, activation)).rebuild()
            - factors.rebuild()
        )
        return loss(error, Weighting(long, short))

    assert cost(own) < 0.7 * cost(factors.coefficients)


@pytest.mark.parametrize("bits", [2, 3, 8])
def test_a_restored_gate_gets_back_half_of_its_shrinkage(bits):
    weights = torch.randn(2, 256, 512)
    rounded = round_matrices(weights, bits)
    before, after = (
        1 - float((each.values() * weights).sum() / weights.square().sum())
        for each in (rounded, restored_gate(rounded))
    )
    assert after == pytest.approx(before / 2, abs=0.004)


def test_zero_weights_and_covariances_give_zeros():
    weighting = Weighting(torch.zeros(1, 40, 40), torch.zeros(1, 70, 70))
    assert not round_matrices(torch.zeros(1, 70, 40), 3, weighting).values().any()
    assert rounding_error(torch.randn(1, 70, 40), 4, weighting).square().mean() < 0.02
