"""Distils a compressed model from its original, and never gives back a worse one."""

from dataclasses import asdict, replace
from pathlib import Path

import torch

from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.metadata import read_metadata, same_tokens
from mobe_converters.checkpoints.mobe import FactoredCheckpoint, MobeWriter
from mobe_converters.checkpoints.outline import Outline
from mobe_converters.checkpoints.rounded import RoundedCheckpoint
from mobe_converters.checkpoints.sources import open_folder, public_name, source_record
from mobe_converters.devices import deterministic, fast_dtype
from mobe_converters.onnx_export.decoder import require_exportable
from mobe_converters.options import TuningOptions
from mobe_converters.progress import Progress
from mobe_converters.reports import Tuning
from mobe_converters.team import Team
from mobe_converters.tuning.adjustments import Adjustments
from mobe_converters.tuning.lessons import Lessons
from mobe_converters.tuning.merged import MergedCheckpoint, MergedRounded
from mobe_converters.tuning.network import Network, choose_memory
from mobe_converters.tuning.text import Text
from mobe_converters.tuning.training import Training, validation_kl
from mobe_converters.work import fingerprint
from mobe_runtime.errors import MobeError


def require_same_tokens(student: Checkpoint, teacher: Checkpoint) -> None:
    sizes_differ = student.config.vocab_size != teacher.config.vocab_size
    if sizes_differ or not same_tokens(read_metadata(student), read_metadata(teacher)):
        raise MobeError(
            f"--teacher {teacher.folder} is not the original of {student.folder}: "
            "their tokenizers or vocabulary sizes differ."
        )


def tuned_bytes(student: Checkpoint | Outline) -> int:
    """Of a fine-tuned checkpoint, in which nothing stays quantised."""
    return max(student.weight_bytes, student.parameters * student.dtype.itemsize)


class Finetuning:
    """Making one reads the text and checks it, and writes nothing."""

    def __init__(self, teacher: Checkpoint, options: TuningOptions, team: Team) -> None:
        if options.data is None or not teacher.family.decoder:
            require_exportable(teacher)
        self._teacher, self._options, self._team, self._device = teacher, options, team, team.device
        self._text, self._dtype = Text(teacher, options), fast_dtype(self._device)
        self.disk_bytes = Lessons.disk_bytes(
            teacher, self._text.windows.numel(), self._text.is_written
        )

    def fingerprint(self, student: Checkpoint) -> str:
        options = asdict(replace(self._options, memory=None))
        stamps = student.stamps(), self._teacher.stamps()
        return fingerprint(self._text.windows, stamps, options, self._device.type, self._dtype)

    def _memory(self, checkpoint: Checkpoint, team: Team) -> str:
        options = self._options
        if options.memory and team.size == self._team.size:
            return options.memory
        return choose_memory(checkpoint, team, self._dtype, options.batch_tokens)

    def _network(self, checkpoint: Checkpoint, team: Team) -> Network:
        return Network(checkpoint, team, self._dtype, self._memory(checkpoint, team))

    @torch.no_grad()
    @deterministic()
    def run(self, student: Checkpoint, work: Path, progress: Progress) -> tuple[Checkpoint, Tuning]:
        """Resumes from what `work` holds. A MoBE checkpoint gives another, in that folder.

        Only the leader merges the result.
        """
        team = self._team
        progress.note(f"Fine-tuning on {self._device}, in the {self._memory(student, team)} mode.")
        lessons = Lessons(self._text, self._network(self._teacher, team.alone), work)
        lessons.prepare(team, progress)
        network = self._network(student, team)
        adjustments = network.adjust = Adjustments(student, self._device)
        state = work / "training.safetensors"
        curve = Training(network, adjustments, lessons, self._options, state).run(progress)
        network.release_layers()
        if not team.leads:
            return student, Tuning(curve, curve[-1].kl)
        tuned = self._merged(student, adjustments, work / "tuned")
        # Measured again, since merging rounds the weights.
        kl = validation_kl(self._network(tuned, team.alone), lessons)
        if not kl < curve[0].kl:
            progress.note("Fine-tuning gained nothing, so the model stays as it was.")
            return student, Tuning(curve, curve[0].kl)
        return tuned, Tuning(curve, kl)

    def _merged(self, student: Checkpoint, adjustments: Adjustments, folder: Path) -> Checkpoint:
        if isinstance(student, RoundedCheckpoint):
            return MergedRounded(student, adjustments)
        merged = MergedCheckpoint(student, adjustments)
        if not isinstance(student, FactoredCheckpoint):
            return merged
        writer = MobeWriter(merged, folder, student.factor_shapes)
        if not writer.finished:
            for layer in student.layers:
                writer.write_layer(layer, {})
            options = replace(self._options, data=public_name(self._options.data), memory=None)
            record = {
                "teacher": source_record(self._teacher.folder),
                "options": {k: v for k, v in asdict(options).items() if v is not None},
            }
            earlier = student.record.get("finetunes", [])
            writer.finish(student.record | {"finetunes": [*earlier, record]})
        return open_folder(folder)
