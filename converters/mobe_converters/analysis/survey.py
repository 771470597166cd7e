"""One pass over the layers, for the prices of their matrices and their profiles."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from mobe_converters.analysis.profiles import Spectrum, profile
from mobe_converters.calibration.statistics import Statistics
from mobe_converters.checkpoints.linears import linears
from mobe_converters.checkpoints.names import matrix_name
from mobe_converters.files import read_json, write_json
from mobe_converters.planning.prices import Price, expert_prices, linear_price
from mobe_converters.progress import Progress
from mobe_converters.reports import LayerProfile


@dataclass(frozen=True)
class Survey:
    prices: dict[str, Price]  # by the matrix's name
    profiles: list[LayerProfile]
    sketches: dict[str, list[float]]  # of each projection's one best basis, by the matrix's name

    def likeness(self, matrices: Sequence[str]) -> list[list[float]]:
        """Between their bases: 1 for the same, and about 0 for unrelated ones."""
        sketches = np.array([self.sketches[name] for name in matrices], ndmin=2)
        products: list[list[float]] = (sketches @ sketches.T).round(3).tolist()
        return products[: len(matrices)]


def _survey_layer(statistics: Statistics, layer: int | None, rank: int | None) -> dict[str, Any]:
    source, profiles, sketches = statistics.source, [], {}
    prices = {
        linear.name: linear_price(linear.weight(source), statistics.metric(linear))
        for linear in linears(source, layer)
    }
    if layer is not None and layer in source.moe_layers:
        experts = statistics.experts(layer)
        for name, price in expert_prices(experts, rank).items():
            prices[matrix_name(layer, name)] = price
        spectra = {name: Spectrum(experts, name, rank) for name in experts.matrices if rank}
        for name, spectrum in spectra.items():
            sketches[matrix_name(layer, name)] = spectrum.sketch.tolist()
        if spectra and experts.trace:
            profiles.append(profile(layer, experts, spectra))
    return asdict(Survey(prices, profiles, sketches))


def survey(statistics: Statistics, rank: int | None, progress: Progress) -> Survey:
    """With no `rank`, only rounding is priced. Each layer is a point to resume from."""
    layers = (None, *statistics.source.layers)
    paths = {layer: statistics.folder / f"survey-{layer}.json" for layer in layers}
    team = statistics.calibration.team
    own = team.share(layers)
    waiting = [layer for layer in own if not paths[layer].exists()]
    progress.start("Planning", len(own), len(own) - len(waiting))
    for layer in waiting:
        write_json(paths[layer], _survey_layer(statistics, layer, rank))
        progress.advance()
    team.wait()
    parts = [read_json(path) for path in paths.values()]
    return Survey(
        {name: Price(**price) for part in parts for name, price in part["prices"].items()},
        [LayerProfile(**fields) for part in parts for fields in part["profiles"]],
        {name: sketch for part in parts for name, sketch in part["sketches"].items()},
    )
