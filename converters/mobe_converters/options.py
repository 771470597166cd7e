"""Options that the command line and the Python API share. Imports nothing heavy."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction

from mobe_runtime.errors import MobeError


@dataclass(frozen=True)
class Effort:
    tokens: int  # of calibration text, at most
    steps: int  # for each factored matrix


EFFORTS = {
    "fast": Effort(tokens=16_384, steps=8),
    "standard": Effort(tokens=98_304, steps=84),
    "thorough": Effort(tokens=262_144, steps=200),
}
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
PRECISIONS = (*DTYPES, "int8", "int4")
DEFAULT_PRECISION = "int4"
MIXED_PRECISION = "mixed"  # what reports call the result of --max-size
DEFAULT_REDUCTION = 0.25
NO_CALIBRATION = "none"
EVALUATION_TOKENS = 16_384
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?) ?(?:([kmgt])(i?)b?|b)", re.IGNORECASE)
_PREFIXES = "kmgt"


def parse_size(size: str | int) -> int:
    """A number of bytes, or text such as 900MB or 1.5GiB."""
    if isinstance(size, int):
        return size
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise MobeError(
            f"--max-size takes a number and a unit, such as 900MB or 1.5GB, not {size!r}."
        )
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(number) * (1024 if binary else 1000) ** power)


def size_text(size: int) -> str:
    """As `--max-size` takes it, rounded up."""
    unit, name = (10**6, "MB") if size >= 10**7 else (10**3, "kB")
    return f"{math.ceil(size / unit)}{name}"


def require_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise MobeError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")


@dataclass(frozen=True)
class CompressOptions:
    reduction: float | None = DEFAULT_REDUCTION  # None leaves it to a size limit
    effort: str = "standard"
    calibration: str | None = None  # None is the built-in corpus
    seed: int = 0

    def __post_init__(self) -> None:
        if self.reduction is not None and not 0 <= self.reduction < 1:
            raise MobeError(
                "--reduction is the share of parameters to remove, from 0 to below 1 "
                f"(0.25 removes a quarter), not {self.reduction}."
            )
        if not 0 <= self.seed < 2**32:
            raise MobeError(f"--seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        require_choice("--effort", self.effort, EFFORTS)
        if self.calibration is not None:
            object.__setattr__(self, "calibration", str(self.calibration))  # callers pass paths


@dataclass(frozen=True)
class Storage:
    """How an export holds its weights: at a precision, or as well as a size allows."""

    precision: str | None = None
    max_size: int | None = None

    @classmethod
    def of(cls, precision: str | None, max_size: str | int | None) -> "Storage":
        if max_size is None:
            require_choice("--precision", precision or DEFAULT_PRECISION, PRECISIONS)
            return cls(precision or DEFAULT_PRECISION)
        if precision is not None:
            raise MobeError("--max-size chooses each matrix's precision. Leave out --precision.")
        return cls(max_size=parse_size(max_size))

    @property
    def is_narrow(self) -> bool:
        """Whether widths vary, and rounding is calibrated."""
        return self.precision in (None, "int4")
