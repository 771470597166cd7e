"""What each reduction, precision and size should give, and which to choose."""

from mobe_converters.analysis.survey import Survey
from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.names import matrix_name
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.options import DEFAULT_PRECISION, DEFAULT_REDUCTION, parse_size, size_text
from mobe_converters.planning.planner import Planner, precision_flags
from mobe_converters.planning.reduction import TOLERANCE
from mobe_converters.reports import Analysis, Prediction

_REDUCTIONS = (0, 0.1, 0.2, DEFAULT_REDUCTION, 0.3, 0.4)
_PRECISIONS = ("bf16", "int8", "int4")
_SIZES = 10
_SMALL_KL = 0.05  # about what people accept of a 4-bit file


def _best_by_size(planner: Planner) -> list[Prediction]:
    least, most = planner.least_bytes(), planner.at_precision(0, "int8").prediction.bytes
    sizes = (int(least * (most / least) ** (step / _SIZES)) for step in range(1, _SIZES))
    return [planner.within(None, parse_size(size_text(size))).prediction for size in sizes]


def _recommendation(planner: Planner, options: list[Prediction], best: list[Prediction]) -> str:
    sentences = []
    defaults = precision_flags(DEFAULT_REDUCTION, DEFAULT_PRECISION)
    if usual := next((each for each in options if each.options == defaults), None):
        winner = planner.within(None, usual.bytes).prediction
        verdict = "Plain quantising is the better buy"
        if winner.reduction >= TOLERANCE:
            verdict = f"The best buy removes {winner.reduction:.0%} of the parameters"
        sentences.append(
            f"{verdict}: {winner.options} should give KL {winner.kl:.2g}, where the defaults "
            f"give {usual.kl:.2g} in as many bytes."
        )
    factored = [each.bytes for each in best if each.reduction >= TOLERANCE]
    if factored:
        sentences.append(f"Factoring pays at {size_text(max(factored))} and below.")
    close = next((each for each in best if each.kl <= _SMALL_KL), best[-1])
    sentences.append(f"To stay close to the original (KL {close.kl:.2g}), use {close.options}.")
    return " ".join(sentences)


def forecast(source: Checkpoint, planner: Planner, survey: Survey, tokens: int) -> Analysis:
    options = [
        planner.at_precision(reduction, precision).prediction
        for precision in _PRECISIONS
        for reduction in _REDUCTIONS
        if reduction <= planner.most_reduction
    ]
    best = _best_by_size(planner)
    return Analysis(
        source_bytes=source.weight_bytes,
        parameters=source.original_parameters,
        calibration_tokens=tokens,
        unrelated_redundancy=planner.rank / source.geometry.long,
        layers=survey.profiles,
        likeness={
            name: survey.likeness([matrix_name(layer, name) for layer in source.moe_layers])
            for name in PROJECTIONS
        },
        options=options,
        best_by_size=best,
        recommendation=_recommendation(planner, options, best),
    )
