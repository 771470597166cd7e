"""A plain checkpoint to a MoBE one: gather, plan, fit. Every layer of each is a resume point."""

import hashlib
import json
import shutil
import zlib
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch

from mobe_converters.calibration.gather import Traces
from mobe_converters.calibration.windows import calibration_windows
from mobe_converters.checkpoints.checkpoint import CONFIG_FILE, Checkpoint
from mobe_converters.checkpoints.metadata import read_metadata
from mobe_converters.checkpoints.mobe import MobeCheckpoint, MobeWriter
from mobe_converters.checkpoints.sources import source_record
from mobe_converters.devices import deterministic, fast_dtype
from mobe_converters.factoring.factors import Factors, FactorShape
from mobe_converters.factoring.layer import ExpertLayer
from mobe_converters.factoring.plan import Budget
from mobe_converters.files import read_json, write_json, writing
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.layerwise import LayerwiseModel
from mobe_converters.options import EFFORTS, NO_CALIBRATION, CompressOptions
from mobe_converters.progress import Progress
from mobe_runtime.errors import MobeError

Plan = dict[tuple[int, str], FactorShape]


class Compression:
    """Making one checks all that can be checked without the weights, and writes nothing."""

    def __init__(self, source: Checkpoint, options: CompressOptions, device: torch.device) -> None:
        if isinstance(source, MobeCheckpoint):
            raise MobeError(
                f"--in {source.folder} is already a MoBE checkpoint. `export` turns it into ONNX."
            )
        self._source, self._options, self._device = source, options, device
        self._effort = EFFORTS[options.effort]
        self._dtype = fast_dtype(device)
        matrices = len(source.moe_layers) * len(PROJECTIONS)
        self._budget = Budget(source.geometry, matrices, source.parameters, options.reduction)
        metadata = read_metadata(source)
        self._windows = torch.empty(0, 0, dtype=torch.long)
        if options.reduction and options.calibration != NO_CALIBRATION:
            self._windows = calibration_windows(
                options.calibration,
                metadata,
                source.config.vocab_size,
                self._effort.tokens,
                options.seed,
            )

    @property
    def fingerprint(self) -> str:
        """Changes with anything that could change the result."""
        source = self._source
        files = [source.folder / CONFIG_FILE, *source.store.files, *source.companions()]
        # Hashing the weights would take as long as a pass over them. No write leaves ctime as is.
        stamps = [
            (str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            for file, status in ((file, file.stat()) for file in files)
        ]
        settings = [asdict(self._options), asdict(self._effort), self._device.type, self._dtype]
        digest = hashlib.sha256(self._windows.numpy().tobytes())
        digest.update(json.dumps([version("mobe-export"), stamps, settings], default=str).encode())
        return digest.hexdigest()[:16]

    @property
    def checkpoint_bytes(self) -> int:
        return int(self._source.weight_bytes * (1 - self._options.reduction))

    @property
    def work_bytes(self) -> int:
        """At the peak, with the checkpoint."""
        source = self._source
        traces = Traces.disk_bytes(
            self._windows.numel(), source.geometry.hidden, len(source.layers)
        )
        return traces + self.checkpoint_bytes

    def run(self, work: Path, progress: Progress) -> Path:
        """Resumes from what `work` holds. Gives the checkpoint's folder, which is inside it."""
        folder, states = work / "checkpoint", work / "states"
        writer = MobeWriter(self._source, folder)
        if writer.finished:
            return folder
        if not states.exists():
            self._source.require_finite(progress)
            with writing(work):
                folder.mkdir(exist_ok=True)
                states.mkdir()
        traces = Traces(states)
        with torch.no_grad(), deterministic():
            if tokens := self._windows.numel():
                progress.note(f"Calibrating on {tokens:,} tokens, on {self._device}.")
                model = LayerwiseModel(self._source, self._device, self._dtype)
                traces.gather(model, self._windows, self._options.seed, progress)
            plan = self._plan(traces, states, progress) if self._options.reduction else {}
            self._fit(plan, traces, writer, progress)
        writer.finish(plan, self._record())
        shutil.rmtree(states)
        return folder

    def _record(self) -> dict[str, object]:
        calibration = self._options.calibration
        if calibration is not None and Path(calibration).expanduser().exists():
            calibration = Path(calibration).name  # checkpoints get shared; paths should not
        return {
            "source": source_record(self._source.folder),
            "options": asdict(self._options) | {"calibration": calibration or "built-in"},
            "calibration_tokens": self._windows.numel(),
            "mobe_export": version("mobe-export"),
        }

    def _layer(self, layer: int, traces: Traces) -> ExpertLayer:
        source, device = self._source, self._device
        matrices = {name: source.dense_experts(layer, name).to(device) for name in PROJECTIONS}
        trace = traces.trace(layer, device) if self._windows.numel() else None
        return ExpertLayer(source.geometry, matrices, trace, self._dtype)

    def _plan(self, traces: Traces, states: Path, progress: Progress) -> Plan:
        paths = {layer: states / f"rough-{layer}.json" for layer in self._source.moe_layers}
        waiting = [layer for layer, path in paths.items() if not path.exists()]
        progress.start("Planning", len(paths), len(paths) - len(waiting))
        for layer in waiting:
            write_json(paths[layer], self._layer(layer, traces).prices(self._budget.smallest.rank))
            progress.advance()
        return self._budget.plan(
            {
                (layer, name): loss
                for layer, path in paths.items()
                for name, loss in read_json(path).items()
            }
        )

    def _fit(self, plan: Plan, traces: Traces, writer: MobeWriter, progress: Progress) -> None:
        layers = self._source.layers
        shapes = {
            layer: {name: plan[layer, name] for name in PROJECTIONS if (layer, name) in plan}
            for layer in layers
        }
        work = {layer: 1 + len(shapes[layer]) * self._effort.steps for layer in layers}
        done = sum(work[layer] for layer in layers if writer.has_layer(layer))
        progress.start("Fitting", sum(work.values()), done)
        for layer in layers:
            if not writer.has_layer(layer):
                writer.write_layer(layer, self._fit_layer(layer, shapes[layer], traces, progress))
                progress.advance()
            traces.discard(layer)

    def _fit_layer(
        self, layer: int, shapes: dict[str, FactorShape], traces: Traces, progress: Progress
    ) -> dict[str, Factors]:
        factored, errors = {}, dict.fromkeys(PROJECTIONS, "whole")
        for name, problem in self._layer(layer, traces).problems(shapes) if shapes else ():
            # Its own stream for each matrix, so that a resumed run draws the same numbers.
            seed = zlib.crc32(f"{layer} {name}".encode(), self._options.seed)
            generator = torch.Generator().manual_seed(seed)
            fit = problem.fit(
                shapes[name], self._effort.steps, generator, self._source.dtype, progress.advance
            )
            factored[name], errors[name] = fit.factors, f"{fit.relative_error:.2%}"
        if self._options.reduction and layer in self._source.moe_layers:
            listed = "  ".join(f"{name} {error:>6}" for name, error in errors.items())
            progress.note(f"Layer {layer:>2} error:  {listed}")
        return factored
