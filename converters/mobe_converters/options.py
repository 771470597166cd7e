"""Options that the command line and the Python API share. Imports nothing heavy."""

from collections.abc import Collection
from dataclasses import dataclass

from mobe_runtime.errors import MobeError


@dataclass(frozen=True)
class Effort:
    tokens: int  # of calibration text, at most
    steps: int  # for each factored matrix


EFFORTS = {
    "fast": Effort(tokens=16_384, steps=8),
    "standard": Effort(tokens=98_304, steps=50),
    "thorough": Effort(tokens=262_144, steps=200),
}
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
PRECISIONS = (*DTYPES, "int8")
DEFAULT_PRECISION = "int8"
NO_CALIBRATION = "none"
EVALUATION_TOKENS = 16_384


def require_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise MobeError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")


@dataclass(frozen=True)
class CompressOptions:
    reduction: float = 0.25
    effort: str = "standard"
    calibration: str | None = None  # None is the built-in corpus
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.reduction < 1:
            raise MobeError(
                "--reduction is the share of parameters to remove, from 0 to below 1 "
                f"(0.25 removes a quarter), not {self.reduction}."
            )
        if not 0 <= self.seed < 2**32:
            raise MobeError(f"--seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        require_choice("--effort", self.effort, EFFORTS)
        if self.calibration is not None:
            object.__setattr__(self, "calibration", str(self.calibration))  # callers pass paths
