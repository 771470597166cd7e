"""The optimiser's loop, which resumes exactly and keeps the best state on validation text."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector

from mobe_converters.checkpoints.checkpoint import Tensors
from mobe_converters.files import write_tensors
from mobe_converters.options import TuningOptions
from mobe_converters.progress import Progress
from mobe_converters.reports import TuningPoint
from mobe_converters.team import Team
from mobe_converters.tuning.adjustments import Adjustments
from mobe_converters.tuning.lessons import Lessons
from mobe_converters.tuning.losses import LOSS_GRADIENTS, kl
from mobe_converters.tuning.network import Network
from mobe_runtime.errors import MobeError

# The step size is this times the root of KL over the number of steps. The errors to undo go as the
# root of KL, and a parameter that sees only noise wanders by the root of the steps.
_RATE = 0.021
_FEWEST_STEPS = 48  # a shorter run takes no larger steps
_BETAS = (0.8, 0.98)
_WARMUP_SHARE = 0.03
_CLIP = 1.0
_VALIDATIONS = 8
_VALIDATION_BATCH = 8
_SAVE_STEPS = 16


def _own_part(windows: Sequence[int], team: Team) -> tuple[Sequence[int], int]:
    """With its weight. A rank that is left out still runs, since the others need its shards."""
    own = team.share(windows)
    return (own, 1) if own else (windows[:1], 0)


def validation_kl(student: Network, lessons: Lessons) -> float:
    windows, total = lessons.text.validation, torch.zeros(1, dtype=torch.float64)
    for first in range(0, len(windows), _VALIDATION_BATCH):
        batch, weight = _own_part(windows[first : first + _VALIDATION_BATCH], student.team)
        for window, states in zip(batch, student.states(lessons.tokens(batch)), strict=True):
            total += weight * float(kl(student.logits(states), lessons.logits(window)))
    return max(float(student.team.total(total)) / len(windows), 0.0)


class Training:
    def __init__(
        self,
        student: Network,
        adjustments: Adjustments,
        lessons: Lessons,
        options: TuningOptions,
        path: Path,
    ) -> None:
        self._student, self._lessons, self._options, self._path = student, lessons, options, path
        self._parameters, text = adjustments.parameters, lessons.text
        self._length = text.windows.shape[1]
        size = max(1, options.batch_tokens // self._length)
        self._batches = [text.order[i : i + size] for i in range(0, len(text.order), size)]
        self._optimiser = torch.optim.AdamW(self._parameters.values(), betas=_BETAS, eps=1e-12)
        self._best: Tensors = {}
        self._curve: list[TuningPoint] = []

    def run(self, progress: Progress) -> list[TuningPoint]:
        """Leaves the best state in the adjustments."""
        steps, done = len(self._batches), self._resume() if self._path.exists() else 0
        progress.start("Fine-tuning", steps, done)
        if not done:
            self._validate(0, progress)
        marks = {math.ceil(steps * (i + 1) / _VALIDATIONS) for i in range(_VALIDATIONS)}
        for step in range(done + 1, steps + 1):
            self._step(self._batches[step - 1], self._rate(step))
            if step in marks:
                self._validate(step, progress)
            if self._student.team.leads and (step in marks or step % _SAVE_STEPS == 0):
                self._save(step)
            progress.advance()
        for name, parameter in self._parameters.items():
            parameter.requires_grad_(False).copy_(self._best[name])
        return self._curve

    def _rate(self, step: int) -> float:
        steps = len(self._batches)
        warming = min(1, step / (1 + _WARMUP_SHARE * steps))
        cosine = (1 + math.cos(math.pi * (step - 1) / steps)) / 2
        peak = _RATE * math.sqrt(self._curve[0].kl / max(steps, _FEWEST_STEPS))
        return peak * self._options.rate * warming * cosine

    def _step(self, windows: list[int], rate: float) -> None:
        student, loss_gradient = self._student, LOSS_GRADIENTS[self._options.loss]
        own, weight = _own_part(windows, student.team)
        tokens = self._lessons.tokens(own)
        with torch.enable_grad():
            states = student.states(tokens)
            # A window's logits at a time: they are larger than all the rest.
            at_states = torch.empty_like(states)
            for row, window in enumerate(own):
                cut = states[row].detach().requires_grad_()
                logits, wanted = student.logits(cut), self._lessons.logits(window)
                at_logits = loss_gradient(logits.detach(), wanted, tokens[row])
                (at_states[row],) = torch.autograd.grad(logits, cut, at_logits)
            states.backward(at_states * (weight / len(windows)))
        if student.team.size > 1:
            gradients = [each.grad for each in self._parameters.values() if each.grad is not None]
            summed = student.team.total(parameters_to_vector(gradients))
            for gradient, part in zip(
                gradients, summed.split([*map(torch.numel, gradients)]), strict=True
            ):
                gradient.copy_(part.view_as(gradient))
        if torch.nn.utils.clip_grad_norm_(self._parameters.values(), _CLIP).isfinite():
            self._optimiser.param_groups[0]["lr"] = rate
            self._optimiser.step()
        self._optimiser.zero_grad()

    def _validate(self, step: int, progress: Progress) -> None:
        tokens = self._length * min(step * len(self._batches[0]), len(self._lessons.text.order))
        point = TuningPoint(tokens, validation_kl(self._student, self._lessons))
        if not step and not math.isfinite(point.kl):
            raise MobeError("The model's numbers overflow. Check its weights.")
        if all(point.kl < earlier.kl for earlier in self._curve):
            self._best = {name: value.detach().clone() for name, value in self._parameters.items()}
        if math.isfinite(point.kl):
            self._curve.append(point)
        progress.note(f"After {tokens:>9,} tokens: validation KL {point.kl:.4f}")

    def _save(self, step: int) -> None:
        curve = torch.tensor([[p.tokens, p.kl] for p in self._curve], dtype=torch.float64)
        tensors = {"step": torch.tensor(step), "curve": curve}
        for name, parameter in self._parameters.items():
            fields = {"value": parameter.detach(), "best": self._best[name]}
            for field, tensor in (fields | self._optimiser.state[parameter]).items():
                tensors[f"{name}/{field}"] = tensor
        write_tensors(self._path, tensors)

    def _resume(self) -> int:
        tensors, state = load_file(self._path), {}
        self._curve = [TuningPoint(int(tokens), kl) for tokens, kl in tensors["curve"].tolist()]
        for number, (name, parameter) in enumerate(self._parameters.items()):
            parameter.copy_(tensors[f"{name}/value"])
            self._best[name] = tensors[f"{name}/best"].clone()
            if f"{name}/step" in tensors:
                fields = ("step", "exp_avg", "exp_avg_sq")
                state[number] = {field: tensors[f"{name}/{field}"].clone() for field in fields}
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": state})
        return int(tensors["step"])
