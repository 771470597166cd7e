"""Two runs over the same windows, as numbers."""

import torch

from mobe_converters.evaluation.runs import Run
from mobe_converters.progress import Progress
from mobe_converters.reports import Agreement, RoutingShift
from mobe_runtime.errors import MobeError

# Of `Agreement.logit_error`. Its median is not moved by the odd token whose routing flips.
_PARITY_LIMITS = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.05}
_INTEGER_PARITY_LIMIT = 0.05


def agreement(run: Run, reference: Run, windows: torch.Tensor, progress: Progress) -> Agreement:
    progress.start("Comparing", len(windows))
    divergences, matches, errors, surprises = [], [], [], []
    for actual, expected, window in zip(run.logits(), reference.logits(), windows, strict=True):
        given, wanted = actual.log_softmax(-1), expected.log_softmax(-1)
        divergences.append((wanted.exp() * (wanted - given)).sum(-1))
        matches.append(actual.argmax(-1) == expected.argmax(-1))
        spread = (expected.amax(-1) - expected.amin(-1)).clamp(min=1e-30)
        errors.append((actual - expected).abs().amax(-1) / spread)
        following = window[1:, None]
        surprises.append(-torch.cat([side.gather(1, following) for side in (given, wanted)], 1))
        progress.advance()
    perplexity, reference_perplexity = torch.cat(surprises).double().mean(0).exp().tolist()
    return Agreement(
        tokens=windows.numel(),
        kl=float(torch.cat(divergences).mean().clamp(min=0)),
        top1=float(torch.cat(matches).float().mean()),
        logit_error=float(torch.cat(errors).median()),
        perplexity=perplexity,
        reference_perplexity=reference_perplexity,
    )


def routing_shifts(run: Run, reference: Run, experts: int) -> list[RoutingShift]:
    shifts = []
    for layer, expected in reference.routing.items():
        actual = run.routing[layer]
        kept = (expected[:, :, None] == actual[:, None, :]).any(-1)
        given, wanted = (
            chosen.flatten().bincount(minlength=experts) / chosen.numel()
            for chosen in (actual, expected)
        )
        changed, usage = (~kept).float().mean(), (given - wanted).abs().sum() / 2
        shifts.append(RoutingShift(layer, float(changed), float(usage)))
    return shifts


def require_parity(parity: Agreement, precision: str) -> None:
    limit = _PARITY_LIMITS.get(precision, _INTEGER_PARITY_LIMIT)
    if not parity.logit_error <= limit:  # true of NaN too
        raise MobeError(
            f"At {precision} precision the export's logits differ from the checkpoint's by "
            f"{parity.logit_error:.2g} of their range, above the limit of {limit}. "
            "Nothing was written."
        )
