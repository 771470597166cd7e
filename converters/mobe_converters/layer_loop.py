"""Fits and rounds each layer: one straight after the other, while its metrics are at hand."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import zip_longest

from mobe_converters.calibration.statistics import Statistics
from mobe_converters.checkpoints.mobe import MobeWriter
from mobe_converters.checkpoints.names import matrix_place
from mobe_converters.compress import Compression
from mobe_converters.factoring.factors import FactorShape
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.progress import Progress
from mobe_converters.quantise import Quantisation

_LAYER_STEPS = 40  # a layer's metrics take about as long as so many steps of a fit
_ROUNDING_STEPS = 50


@dataclass(frozen=True)
class LayerLoop:
    statistics: Statistics
    compression: Compression
    writer: MobeWriter | None
    quantisation: Quantisation | None
    single_pass: bool

    def _is_finished(self, layer: int) -> bool:
        return all(each.has_layer(layer) for each in (self.writer, self.quantisation) if each)

    def _steps_left(self, layer: int, rest: int) -> int:
        if self._is_finished(layer):
            return 0
        is_fitted = self.writer and self.writer.has_layer(layer)
        return rest + (0 if is_fitted else self.compression.steps(layer))

    def run(self, shapes: Mapping[str, FactorShape], progress: Progress) -> None:
        source, team = self.statistics.source, self.statistics.calibration.team
        # Layers that share a pool need it written and rounded first.
        owners = sorted({matrix_place(s.shared_by[0])[0] for s in shapes.values() if s.shared_by})
        others = team.share([layer for layer in source.layers if layer not in owners])
        rounds = [owners if team.leads else [], others]
        layers = [layer for each in rounds for layer in each]
        rest = _LAYER_STEPS + (_ROUNDING_STEPS if self.quantisation else 0)
        fits = sum(map(self.compression.steps, layers))
        total = fits + rest * len(layers)
        progress.start(
            "Fitting" if fits or not self.quantisation else "Rounding",
            total,
            total - sum(self._steps_left(layer, rest) for layer in layers),
        )
        for each in rounds:
            for layer, following in zip_longest(each, each[1:]):
                if not self._is_finished(layer):
                    with self._reading_ahead(following):
                        self._work(layer, progress)
                    progress.advance(rest)
                self.statistics.discard(layer)
                if self.single_pass:
                    source.store.drop_through(layer)
            team.wait()
        if team.leads:
            self._finish()
        team.wait()

    @contextmanager
    def _reading_ahead(self, layer: int | None) -> Iterator[None]:
        """A GPU would wait for the disk. A fault is met again when the layer's turn comes."""
        with ThreadPoolExecutor(1) as reader:
            if layer is not None and self._reads_ahead:
                reader.submit(self.statistics.source.store.read_ahead, layer)
            yield

    @property
    def _reads_ahead(self) -> bool:
        """A single pass has room for one layer's shards."""
        return self.statistics.calibration.device.type == "cuda" and not self.single_pass

    def _work(self, layer: int, progress: Progress) -> None:
        source, writer = self.statistics.source, self.writer
        if self.single_pass:
            self.statistics.gather_forward(layer)
        experts = cache(partial(self.statistics.experts, layer))
        if writer and writer.has_layer(layer):
            factors = writer.factors(layer)
        else:
            factors = self.compression.fit_layer(layer, experts, progress)
            if writer:
                writer.write_layer(layer, factors)
        if self.quantisation:
            projections = PROJECTIONS if layer in source.moe_layers else ()
            stored = {
                name: factors.get(name) or source.experts(layer, name) for name in projections
            }
            self.quantisation.write_layer(layer, stored, experts)

    def _finish(self) -> None:
        if self.quantisation and not self.quantisation.has_layer(None):
            if self.single_pass:
                self.statistics.gather_forward(None)
            self.quantisation.write_vocabulary()
        if self.writer and not self.writer.finished:
            self.writer.finish(self.compression.record())
