"""Options and prices to a plan: how each matrix is stored, and what that should cost."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from mobe_converters.checkpoints.architecture import Architecture
from mobe_converters.checkpoints.names import matrix_place
from mobe_converters.devices import float_dtype
from mobe_converters.factoring.factors import FactorShape
from mobe_converters.options import (
    DTYPES,
    MIXED_PRECISION,
    NO_CALIBRATION,
    CompressOptions,
    size_text,
)
from mobe_converters.planning.allocation import Choice, allocate
from mobe_converters.planning.prices import Price
from mobe_converters.planning.reduction import Budget
from mobe_converters.planning.sizes import (
    Matrix,
    graph_bytes,
    latent_bytes,
    matrices,
    unpacked_bytes,
)
from mobe_converters.quantising.experts import Widths
from mobe_converters.quantising.grid import WIDTHS, grid
from mobe_converters.reports import Prediction
from mobe_runtime.errors import MobeError

INT4_SPARE_BITS = 0.8  # for each weight, to spend on the matrices where width matters most
# Layer 0 reads little but token identities, so calibration holds only for the vocabulary that it
# saw. A rare first token can then fail to make an attention sink, which ruins a text. So it can
# behind early gates of the fewest bits, and no gradient foresees either.
_SINK_RISK = 4.0
_EARLY_SHARE = 0.25  # of the layers
# Gradients miss the choices of experts that an error flips, and early errors meet more routers.
_FIRST_AND_LAST_LAYER = (1.3, 0.85)
# Measured on Granite. The first two give KL from prices; the others are what rounding each
# factor costs, beside rounding the whole matrix.
_FACTORING_KL = 0.9
_ROUNDING_KL = 0.7
_COEFFICIENT_ROUNDING = 1.85
_POOL_ROUNDING = 1.05
_ACTIVATION_DISTORTION = 2.3e-4  # the kernels round their inputs whatever the width


@dataclass(frozen=True)
class Plan:
    choices: Mapping[str, Choice]  # by the matrix's name
    parameters: int
    prediction: Prediction

    @cached_property
    def shapes(self) -> dict[str, FactorShape]:
        return {name: choice.shape for name, choice in self.choices.items() if choice.shape}

    def pool_bits(self, matrix: str) -> int:
        """A shared pool has one width: the most that its users' parts pay for together."""
        users = self.shapes[matrix].shared_by or (matrix,)
        paid = sum(self.choices[user].widths.pool for user in users) // len(users)
        return paid if paid > WIDTHS[-1] else max(bits for bits in WIDTHS if bits <= paid)


class Planner:
    """With no prices it still knows sizes, which is enough to refuse what cannot be met."""

    def __init__(self, source: Architecture, options: CompressOptions | None = None) -> None:
        options = options or CompressOptions()
        self._source, self._fit_loss = source, 1.0
        self.matrices = {matrix.name: matrix for matrix in matrices(source)}
        self._prices: Mapping[str, Price] = dict.fromkeys(self.matrices, Price(1.0, 1.0))
        self._unpacked = unpacked_bytes(source)
        self._graph = graph_bytes(source)
        self._as_paper = options.form == "mix" and options.calibration == NO_CALIBRATION
        spared = ("down",) if self._as_paper or options.bases else ()
        self._experts = [
            matrix
            for name, matrix in self.matrices.items()
            if matrix.experts and matrix_place(name)[1] not in spared
        ]
        self._budget = Budget(
            source.geometry,
            len(self._experts),
            source.original_parameters,
            options.rank,
            options.mix_activation,
        )
        self._is_factored = source.is_factored
        self._given: Mapping[str, FactorShape] | None = None
        if self._is_factored:
            self._given = source.factor_shapes
        elif options.bases:
            shape = self._budget.with_bases(options.bases)
            self._given = {matrix.name: shape for matrix in self._experts}

    def priced(self, prices: Mapping[str, Price], fit_loss: float = 1.0) -> Planner:
        """`fit_loss` is the loss of the intended fit, beside that of the standard effort."""
        planner = copy.copy(self)
        planner._prices, planner._fit_loss = prices, fit_loss
        return planner

    def given(self, shapes: Mapping[str, FactorShape]) -> Planner:
        """One that keeps these shapes, and chooses only bits."""
        planner = copy.copy(self)
        planner._given = shapes
        return planner

    @property
    def rank(self) -> int:
        return self._budget.smallest.rank

    @property
    def most_reduction(self) -> float:
        return self._budget.limit

    def _unplanned(self, bits: int) -> int:
        """The bytes of the weights that leave nothing to choose."""
        return self._unpacked + latent_bytes(self._source, bits)

    @property
    def _fixed(self) -> int:
        """In a file of integer weights."""
        return self._graph + self._unplanned(8)

    def _risk(self, matrix: Matrix, bits: int | None = None) -> float:
        if matrix.experts and bits == WIDTHS[0]:
            layer, projection = matrix_place(matrix.name)
            if projection == "gate" and layer < _EARLY_SHARE * len(self._source.layers):
                return _SINK_RISK
        return _SINK_RISK if matrix.layer == 0 else 1.0

    def _depth(self, matrix: Matrix) -> float:
        if matrix.layer is None:
            return 1.0
        first, last = _FIRST_AND_LAST_LAYER
        return first + (last - first) * matrix.layer / len(self._source.layers)

    def _choice(self, matrix: Matrix, shape: FactorShape | None, widths: Widths) -> Choice:
        price = self._prices[matrix.name]
        own, pool = (
            grid(bits).distortion if bits in WIDTHS else 0.0 for bits in (widths.own, widths.pool)
        )
        distortion = _COEFFICIENT_ROUNDING * own + _POOL_ROUNDING * pool if shape else own
        loss = _ROUNDING_KL * price.rounding * distortion
        if shape and not self._is_factored:
            rough = _FACTORING_KL * self._fit_loss * price.factoring
            loss += rough * self._budget.loss_ratio(shape)
        size, risk = matrix.bytes(shape, widths), self._risk(matrix, widths.own)
        return Choice(shape, widths, size, loss * self._depth(matrix), risk)

    def _choices(
        self, shapes: Mapping[str, Iterable[FactorShape | None]], widths: Sequence[int]
    ) -> dict[str, list[Choice]]:
        return {
            name: [
                self._choice(matrix, shape, Widths(own, pool))
                for shape in shapes[name]
                for own, pool in product(widths, widths if shape else widths[:1])
            ]
            for name, matrix in self.matrices.items()
        }

    def _shapes(self, reduction: float | None) -> dict[str, list[FactorShape | None]]:
        """Those that each matrix may take. With no reduction given, experts may take any."""
        if self._given is not None:
            chosen = self._given
        elif reduction is None:
            any_shape = [None, *self._budget.shapes()]
            free = {each.name for each in self._experts}
            return {name: any_shape if name in free else [None] for name in self.matrices}
        elif self._as_paper:
            chosen = self._budget.spread([each.name for each in self._experts], reduction)
        else:
            prices = {
                each.name: self._prices[each.name].factoring * self._depth(each) * self._risk(each)
                for each in self._experts
            }
            chosen = self._budget.plan(prices, reduction)
        return {name: [chosen.get(name)] for name in self.matrices}

    def _plan(self, chosen: Mapping[str, Choice], options: str, precision: str) -> Plan:
        pairs = [(self.matrices[name], choice) for name, choice in chosen.items()]
        removed = sum(each.parameters(None) - each.parameters(way.shape) for each, way in pairs)
        read = sum(each.bytes_per_token(way.shape, way.widths) for each, way in pairs)
        kl = sum(way.kl for way in chosen.values())
        if precision not in DTYPES:
            kl += _ACTIVATION_DISTORTION * sum(p.rounding for p in self._prices.values())
        unplanned = self._unplanned(pairs[0][1].widths.own)
        prediction = Prediction(
            options,
            precision,
            reduction=removed / self._source.original_parameters,
            bytes=self._graph + unplanned + _bytes(chosen),
            bytes_per_token=round(unplanned + read),
            kl=kl,
        )
        return Plan(chosen, self._source.original_parameters - round(removed), prediction)

    def at_precision(self, reduction: float | None, precision: str) -> Plan:
        shapes, spare = self._shapes(reduction), 0
        if precision == "int4":
            widths = [bits for bits in WIDTHS if bits >= 4]
            weights = sum(each.parameters(shapes[name][0]) for name, each in self.matrices.items())
            spare = int(weights * INT4_SPARE_BITS / 8)
        else:
            widths = [8 * float_dtype(precision).itemsize if precision in DTYPES else 8]
        choices = self._choices(shapes, widths)
        chosen = allocate(choices, _bytes(allocate(choices, 0)) + spare)
        return self._plan(chosen, precision_flags(reduction, precision), precision)

    def least_bytes(self, reduction: float | None = None) -> int:
        return self._fixed + _bytes(allocate(self._choices(self._shapes(reduction), WIDTHS[:1]), 0))

    def within(self, reduction: float | None, max_size: int) -> Plan:
        if max_size < (least := self.least_bytes(reduction)):
            at = "" if reduction is None else " at this reduction"
            raise MobeError(
                f"--max-size {size_text(max_size)} is too small: the least that this model can "
                f"take{at} is {size_text(least)}."
            )
        chosen = allocate(self._choices(self._shapes(reduction), WIDTHS), max_size - self._fixed)
        return self._plan(chosen, f"--max-size {size_text(max_size)}", MIXED_PRECISION)


def precision_flags(reduction: float | None, precision: str) -> str:
    removing = "" if reduction is None else f"--reduction {reduction:g} "
    return f"{removing}--precision {precision}"


def _bytes(chosen: Mapping[str, Choice]) -> int:
    return sum(choice.bytes for choice in chosen.values())
