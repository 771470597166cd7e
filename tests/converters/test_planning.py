import itertools

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mobe_converters.checkpoints.names import matrix_name
from mobe_converters.checkpoints.sources import open_folder
from mobe_converters.geometry import Geometry
from mobe_converters.options import parse_size, size_text
from mobe_converters.planning.allocation import Choice, allocate
from mobe_converters.planning.planner import Planner
from mobe_converters.planning.prices import Price
from mobe_converters.planning.reduction import TOLERANCE, Budget
from mobe_converters.quantising.experts import Widths
from mobe_runtime import MobeError
from tests import tiny

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@seeded
@given(
    geometry=st.builds(
        Geometry, st.integers(4, 64), st.just(2), st.integers(16, 1500), st.integers(16, 1500)
    ),
    layers=st.integers(1, 8),
    reduction=st.floats(0.001, 0.45),
    random=st.randoms(use_true_random=False),
)
def test_a_plan_meets_the_reduction_and_spares_costly_matrices(geometry, layers, reduction, random):
    losses = {str(number): random.uniform(0.01, 9) for number in range(3 * layers)}
    parameters = int(1.1 * len(losses) * geometry.parameters)
    try:
        plan = Budget(geometry, len(losses), parameters).plan(losses, reduction)
    except MobeError:
        assume(False)
    savings = {key: plan[key].saving(geometry) if key in plan else 0 for key in losses}
    assert sum(savings.values()) / parameters == pytest.approx(reduction, abs=TOLERANCE)
    assert all(savings[key] > 0 for key in plan)
    whole = [losses[key] for key in losses if key not in plan]
    assert all(losses[key] <= loss for key in plan for loss in whole)


def test_too_large_a_reduction_is_told_what_the_model_allows():
    granite = Geometry(32, 8, hidden=1024, width=512)
    # One basis of rank 448 leaves 119/256 of each of the 72 matrices.
    with pytest.raises(MobeError, match=r"--reduction 0\.5 .* 0\.484"):
        Budget(granite, 72, 1_334_628_352).plan({}, 0.5)


@seeded
@given(prices=st.lists(st.floats(0.01, 100), min_size=4, max_size=4), budget=st.integers(8, 26))
def test_an_allocation_is_the_best_that_a_full_search_finds(prices, budget):
    choices = {
        str(number): [Choice(None, Widths(bits), bits, price / 4**bits) for bits in range(2, 7)]
        for number, price in enumerate(prices)
    }
    chosen = allocate(choices, budget).values()
    fitting = [
        ways
        for ways in itertools.product(*choices.values())
        if sum(w.bytes for w in ways) <= budget
    ]
    assert sum(way.bytes for way in chosen) <= budget
    best = min(sum(way.loss for way in ways) for ways in fitting)
    assert sum(way.loss for way in chosen) == pytest.approx(best)


def planner_with(folder, **prices):
    source = open_folder(folder)
    usual = dict.fromkeys(Planner(source).matrices, Price(rounding=1.0, factoring=1.0))
    return Planner(source).priced(usual | prices)


def test_the_first_layer_stays_whole_unless_it_is_far_the_cheapest(granite):
    first = matrix_name(0, "up")

    def is_factored(price):
        planner = planner_with(granite, **{first: Price(1.0, price)})
        return first in planner.at_precision(0.03, "int8").shapes

    assert is_factored(0.1) and not is_factored(0.5)


def test_early_gates_are_the_last_to_take_2_bits(tmp_path):
    folder = tiny.save(tmp_path, num_hidden_layers=8)
    gates = [matrix_name(layer, "gate") for layer in range(8)]
    planner = planner_with(folder, **dict.fromkeys(gates[:2], Price(0.4)))
    least = planner.least_bytes(0)
    plans = (planner.within(0, least + spare) for spare in range(0, 10**6, 5000))
    widths = ([plan.choices[name].widths.own for name in gates] for plan in plans)
    first_to_rise = next(each for each in widths if max(each[2:]) > 2)
    assert first_to_rise[:2] == [3, 3]


def test_int4_keeps_8_bits_where_they_matter(granite):
    dear = "model.layers.1.self_attn.o_proj"
    plan = planner_with(granite, **{dear: Price(1000.0)}).at_precision(0, "int4")
    widths = {name: choice.widths.own for name, choice in plan.choices.items()}
    assert widths.pop(dear) == 8 and min(widths.values()) == 4


def test_a_size_limit_factors_only_what_is_cheap_to_factor(granite):
    cheap = matrix_name(1, "gate")
    planner = planner_with(granite, **{cheap: Price(1.0, factoring=1e-4)})
    assert list(planner.within(None, planner.least_bytes(0) + 60_000).shapes) == [cheap]


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("900MB", 900_000_000),
        (" 900 mb ", 900_000_000),
        ("0.822G", 822_000_000),
        ("1.5GiB", 3 * 2**29),
        ("2TB", 2 * 10**12),
        ("512B", 512),
        (512, 512),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size
    assert size <= parse_size(size_text(size)) < size * 1.1 + 1000


@pytest.mark.parametrize("text", ["900", "1,5GB", "-1MB", "MB", "1e9MB", "", "900 apples"])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(MobeError, match="--max-size takes a number and a unit"):
        parse_size(text)
