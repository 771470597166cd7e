"""The download, disk, memory and time that a job needs, and whether this machine has them."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from mobe_converters.calibration.gather import Traces
from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.linears import linears
from mobe_converters.checkpoints.names import EMBEDDING
from mobe_converters.checkpoints.outline import Outline
from mobe_converters.devices import fast_dtype, memory_bytes
from mobe_converters.factoring.covariances import are_few
from mobe_converters.files import space_shortfall
from mobe_converters.finetune import tuned_bytes
from mobe_converters.geometry import PROJECTIONS
from mobe_converters.job import Job
from mobe_converters.options import size_words
from mobe_converters.planning import operations
from mobe_converters.planning.operations import Operations
from mobe_converters.reports import Estimate
from mobe_converters.sharing import waiting_bytes
from mobe_converters.stacks import Room
from mobe_converters.streaming import holds_experts
from mobe_converters.team import Team
from mobe_converters.tuning.lessons import Lessons
from mobe_converters.work import WorkFolder

SINGLE_PASS_COST = (
    "It cannot run the model backward or price its matrices, which on Granite took a fit's KL "
    "from 0.18 to 0.45."
)
_LIBRARY_BYTES = 1.5e9
_BORROWED_SHARDS = 4  # beside a layer's own: those that it straddles, the embedding's, the head's
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Places:
    work: WorkFolder
    model: Path | None = None
    checkpoint: Path | None = None


class Needs:
    """`tokens` are those of the calibration text."""

    def __init__(self, job: Job, source: Checkpoint | Outline, tokens: int, team: Team) -> None:
        self._job, self._source, self._tokens, self._team = job, source, tokens, team
        self._shapes, self._source_bytes = job.unpriced.shapes, source.weight_bytes
        self._missing = sorted(map(source.shards.size, source.shards.missing()), reverse=True)
        self._dtype, self._room = fast_dtype(team.device), Room(team.device)

    def _checkpoint_bytes(self) -> int:
        """Whole matrices stay as they are stored, and factors take the embedding's type."""
        source, geometry, shapes = self._source, self._source.geometry, self._shapes.values()
        factors = sum(geometry.parameters - shape.saving(geometry) for shape in shapes)
        whole = 1 - len(shapes) * geometry.parameters / source.parameters
        planned = int(self._source_bytes * whole + factors * source.dtype.itemsize)
        # Under --max-size, the prices may yet leave everything whole.
        return planned if self._job.storage.precision else max(planned, self._source_bytes)

    def _stack_bytes(self) -> list[int]:
        """Of each stack that a layer's fit has at once."""
        if not self._job.needs_statistics:
            return []
        experts, top_k, hidden, width = vars(self._source.geometry).values()
        size, matrices = self._dtype.itemsize, self._source.geometry.parameters
        stacks = [4 * matrices, *[size * matrices] * 5] if self._job.rank else []
        if self._tokens:
            stacks += [size * experts * width**2] * len(PROJECTIONS)
            if not are_few(self._tokens * top_k / experts, hidden):
                stacks += [size * experts * hidden**2] * 2
        return stacks

    def _work_bytes(self, single_pass: bool) -> int:
        """At most, at the peak. Rounded weights wait at a byte each."""
        job, source = self._job, self._source
        rounded = source.parameters if job.storage.max_size else job.unpriced.parameters
        total = job.storage.is_narrow * rounded + job.writes_checkpoint * self._checkpoint_bytes()
        spilled = sum(size for size in self._stack_bytes() if size > self._room.stack_bytes)
        total += spilled * self._team.size + Traces.disk_bytes(source, self._tokens, single_pass)
        if job.shares:
            total += waiting_bytes(source, self._dtype)
        if job.tuning_tokens:
            total += Lessons.disk_bytes(source, job.tuning_tokens, is_written=True)
            total += 0 if job.storage.is_narrow else tuned_bytes(source)
        if single_pass:
            held = self._source_bytes // len(source.layers) + sum(self._missing[:_BORROWED_SHARDS])
            total += min(held, sum(self._missing))
        return total

    def _memory(self) -> dict[torch.device, int]:
        """Of each process, by its largest stage."""
        source, geometry, size = self._source, self._source.geometry, self._dtype.itemsize
        states, experts = 2 * self._tokens * geometry.hidden, len(PROJECTIONS) * geometry.parameters
        sides = [each.shape(source) for each in linears(source, source.moe_layers[0])]
        gathering = size * sum(math.prod(each) + self._tokens * sum(each) for each in sides)
        gathering += size * experts * holds_experts(source, self._team.device, self._dtype)
        pool = max((each.pool_blocks * each.block for each in self._shapes.values()), default=0)
        fitting = sum(each for each in self._stack_bytes() if each <= self._room.stack_bytes)
        # The pool and its gradient in fp32, its momentum, and any copy to compute with.
        each_weight = 10 + size * (self._dtype != torch.float32)
        fitting += each_weight * pool * geometry.long + 4 * states + 32 * geometry.long**2
        if self._job.shares:
            fitting += sum(self._stack_bytes())
        vocabulary = 4 * math.prod(source.shapes[EMBEDDING])
        holding = max(6 * states, experts)
        rounding = 0.0
        if self._job.storage.is_narrow:
            # A layer's factors wait in 16 bits, and its codes in 8, beside a group's temporaries.
            factored = len(PROJECTIONS) * bool(self._shapes)
            group = min(self._room.stack_bytes, 4 * geometry.experts * geometry.long**2)
            rounding = 4 * pool * geometry.long + 6 * group
            holding = max(holding, experts + factored * geometry.parameters)
            rounding += holding * (self._team.device == _CPU)
        computing = int(max(gathering, fitting * self._job.needs_statistics, rounding, vocabulary))
        if self._team.device == _CPU:
            return {_CPU: int(_LIBRARY_BYTES + max(computing, holding) + 2 * states)}
        return {_CPU: int(_LIBRARY_BYTES + holding), self._team.device: computing}

    def operations(self) -> Operations:
        """Along the longest path: the ranks divide all but the gathering."""
        job, source, tokens = self._job, self._source, self._tokens
        divided = operations.forward_pass(source, job.tuning_tokens) * 3
        if job.needs_statistics:
            steps = job.effort.steps * job.factors
            divided += operations.fitting(
                source, tokens, self._shapes, steps, job.storage.is_narrow
            )
            divided += operations.planning(source, tokens, job.rank) * (not job.single_pass)
        return operations.gathering(source, tokens) + divided * (1 / self._team.size)

    def _disk_shortfall(self, places: Places, single_pass: bool) -> str | None:
        sizes = [
            (self._source.folder, 0 if single_pass else sum(self._missing)),
            (places.model, self._job.unpriced.prediction.bytes),
            (places.checkpoint, self._checkpoint_bytes()),
            places.work.needs(self._work_bytes(single_pass)),
        ]
        return space_shortfall([(path, size) for path, size in sizes if path and size])

    def _shortfalls(self, places: Places, memory: dict[torch.device, int]) -> list[str]:
        job, shortfalls = self._job, []
        if disk := self._disk_shortfall(places, job.single_pass):
            may_offer = self._missing and not job.single_pass and not job.needs_whole_model
            if may_offer and not self._disk_shortfall(places, single_pass=True):
                disk += f" --single-pass fits: it drops each shard once used. {SINGLE_PASS_COST}"
            shortfalls.append(disk)
        for device, size in memory.items():
            if size > memory_bytes(device):
                shortfalls.append(
                    f"Not enough memory on {device}: a layer needs about {size_words(size)}, and "
                    f"there are {size_words(memory_bytes(device))}."
                )
        return shortfalls

    def estimate(self, places: Places) -> Estimate:
        job, memory, device = self._job, self._memory(), self._team.device
        passes = 1 + (2 * bool(self._tokens) + 2 * job.needs_statistics) * (not job.single_pass)
        model = job.unpriced.prediction.bytes if places.model else 0
        return Estimate(
            original_parameters=self._source.original_parameters,
            parameters=job.unpriced.parameters,
            source_bytes=self._source_bytes,
            download_bytes=sum(self._missing),
            output_bytes=model + (self._checkpoint_bytes() if places.checkpoint else 0),
            work_bytes=self._work_bytes(job.single_pass),
            memory_bytes=memory[_CPU],
            gpu_memory_bytes=0 if device == _CPU else memory[device],
            seconds=self.operations().seconds(device, passes * self._source_bytes),
            shortfalls=self._shortfalls(places, memory),
        )
