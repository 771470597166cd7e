"""A student's logits against the teacher's, [length, vocabulary], as a mean over a window."""

from collections.abc import Callable

import torch
from torch.nn import functional

Gradient = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # at the student's

_MSE_SHARE = 0.7


def kl(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    given, wanted = student.log_softmax(-1), teacher.log_softmax(-1)
    return functional.kl_div(given, wanted, log_target=True, reduction="batchmean")


def kl_gradient(student: torch.Tensor, teacher: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Autograd makes three times as many passes over the logits."""
    return student.softmax(-1).sub_(teacher.softmax(-1)).div_(len(student))


def mse_ce(student: torch.Tensor, teacher: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    surprise = functional.cross_entropy(student[:-1], tokens[1:].to(student.device))
    return _MSE_SHARE * functional.mse_loss(student, teacher) + (1 - _MSE_SHARE) * surprise


LOSS_GRADIENTS: dict[str, Gradient] = {"kl": kl_gradient, "mse-ce": torch.func.grad(mse_ce)}
