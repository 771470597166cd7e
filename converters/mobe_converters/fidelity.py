"""How closely an ONNX file's logits follow a checkpoint's, as transformers runs it."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.layerwise import LayerwiseModel
from mobe_converters.progress import Progress
from mobe_converters.reports import Agreement
from mobe_runtime.decoder import Decoder
from mobe_runtime.errors import MobeError

# Of `Agreement.logit_error`. Its median is not moved by the odd token whose routing flips.
_PARITY_LIMITS = {"fp32": 1e-4, "int8": 0.05}


@dataclass(frozen=True)
class Reference:
    """A checkpoint that has run some windows of tokens, in fp32, up to its output head."""

    model: LayerwiseModel
    windows: torch.Tensor
    states: torch.Tensor

    @classmethod
    def run(
        cls,
        checkpoint: Checkpoint,
        windows: torch.Tensor,
        device: torch.device,
        stage: str,
        progress: Progress,
    ) -> "Reference":
        model = LayerwiseModel(checkpoint, device, torch.float32)
        progress.start(stage, len(checkpoint.layers))
        return cls(model, windows, model.final_states(windows, progress))

    def _logits(self) -> Iterator[torch.Tensor]:
        with self.model.head():
            for state in self.states.split(1):
                yield self.model.logits(self.model.place(state))[0].cpu()

    def compare(self, decoder: Decoder) -> Agreement:
        divergences, matches, errors = [], [], []
        for expected, window in zip(self._logits(), self.windows, strict=True):
            cache = decoder.new_cache(rows=1, capacity=len(window))
            actual = torch.from_numpy(decoder.forward(cache, window[None].numpy())[0])
            wanted = expected.log_softmax(-1)
            divergences.append((wanted.exp() * (wanted - actual.log_softmax(-1))).sum(-1))
            matches.append(actual.argmax(-1) == expected.argmax(-1))
            spread = (expected.amax(-1) - expected.amin(-1)).clamp(min=1e-30)
            errors.append((actual - expected).abs().amax(-1) / spread)
        return Agreement(
            tokens=self.windows.numel(),
            kl=float(torch.cat(divergences).mean().clamp(min=0)),
            top1=float(torch.cat(matches).float().mean()),
            logit_error=float(torch.cat(errors).median()),
        )


def require_parity(parity: Agreement, precision: str) -> None:
    if not parity.logit_error <= _PARITY_LIMITS[precision]:  # true of NaN too
        raise MobeError(
            f"At --precision {precision} the export's logits differ from the checkpoint's by "
            f"{parity.logit_error:.2g} of their range, above the limit of "
            f"{_PARITY_LIMITS[precision]}. Nothing was written."
        )
