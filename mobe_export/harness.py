"""A model class for lm-evaluation-harness. `python -m mobe_export.harness` is its command line."""

from typing import Any

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.registry import register_model
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from mobe_converters.evaluation.tasks import ScoredModel, onnx_scorer
from mobe_converters.progress import SILENT
from mobe_runtime import load
from mobe_runtime.errors import MobeError

_WINDOW = 2048  # tokens of a long text at a time
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@register_model("mobe")
class MobeLM(ScoredModel):
    """`model` is an ONNX file. It runs on the CPU, unless `on` names a device."""

    def __init__(self, model: str, threads: int | None = None, on: str = "cpu", **_: Any) -> None:
        self._model = load(model, threads, on)
        super().__init__(onnx_scorer(self._model.decoder), self._model.decoder.metadata, "", SILENT)

    def loglikelihood_rolling(self, requests: Any, **_: Any) -> list[float]:
        length, totals = min(_WINDOW, self._metadata.context_length), []
        for (text,) in (request.args for request in requests):
            windows = get_rolling_token_windows(self.tok_encode(text), self.eot_token_id, length, 1)
            pairs = map(make_disjoint_window, windows)
            scored = self._loglikelihood_tokens([(None, seen, new) for seen, new in pairs])
            totals.append(sum(likelihood for likelihood, _ in scored))
        return totals

    def generate_until(self, requests: Any, **_: Any) -> list[str]:
        return [self._answer(*request.args) for request in requests]

    def _answer(self, prompt: str, settings: dict[str, Any]) -> str:
        if unknown := settings.keys() - {"until", "do_sample", "max_gen_toks", *_SAMPLING}:
            raise MobeError(f"The task asks for {', '.join(unknown)}, which is not supported.")
        sampling = {name: settings[name] for name in _SAMPLING if name in settings}
        if not settings.get("do_sample", sampling.get("temperature")):
            sampling["temperature"] = 0
        limit, stop = settings.get("max_gen_toks", 256), settings.get("until", ())
        return self._model.generate(prompt, raw=True, max_new_tokens=limit, stop=stop, **sampling)


if __name__ == "__main__":
    cli_evaluate()
