"""Options that the command line and the Python API share. Imports nothing heavy."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from fractions import Fraction

from mobe_runtime.errors import MobeError


@dataclass(frozen=True)
class Effort:
    tokens: int  # of calibration text, at most
    steps: int  # for each factored matrix
    tuning_tokens: int = 0  # that `convert` fine-tunes on


TUNING_TOKENS = 524_288
EFFORTS = {
    "fast": Effort(tokens=16_384, steps=8),
    "standard": Effort(tokens=98_304, steps=84),
    "thorough": Effort(tokens=262_144, steps=200, tuning_tokens=TUNING_TOKENS),
}
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
PRECISIONS = (*DTYPES, "int8", "int4")
DEFAULT_PRECISION = "int4"
MIXED_PRECISION = "mixed"  # what reports call the result of --max-size
DEFAULT_REDUCTION = 0.25
NO_CALIBRATION = "none"
FORMS = ("select", "mix")
ACTIVATIONS = ("silu", "tanh", "none")
SHARING_MODES = ("layer", "auto", "global")
TARGETS = ("cpu", "cuda")
PURPOSES = ("edge", "server")
PLATFORMS = ("linux-aarch64",)
LOSSES = ("kl", "mse-ce")
MEMORY_MODES = ("whole", "checkpointed", "blockwise")
MOST_TUNING_TEXT = 2**24  # tokens; each takes a hidden state on disk
_MOST_TUNING = {"tokens": 2**32, "epochs": 256}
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


def size_words(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 10**9 else f"{size / 1e6:,.1f} MB"


def require_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise MobeError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")


def _require_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise MobeError(f"--seed must be from 0 to {2**32 - 1}, not {seed}.")


def _require_positive(options: object, *names: str) -> None:
    for name in names:
        if (value := getattr(options, name)) is not None and not 0 < value < math.inf:
            raise MobeError(f"{_flag(name)} must be above 0, not {value}.")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _paths_as_text(options: object, *names: str) -> None:
    for name in names:
        if (value := getattr(options, name)) is not None:
            object.__setattr__(options, name, str(value))


@dataclass(frozen=True)
class CompressOptions:
    reduction: float | None = None  # None leaves it to a size limit, or to the bases
    effort: str = "standard"
    calibration: str | None = None  # None is the built-in corpus
    seed: int = 0
    form: str = "select"
    activation: str | None = None  # of the mix form; None is SiLU
    bases: int | None = None  # for every gate and up
    rank: int | None = None
    share_bases: str = "layer"
    bases_from: str | None = None
    top_k: int | None = None

    def __post_init__(self) -> None:
        if self.reduction is not None and not 0 <= self.reduction < 1:
            raise MobeError(
                "--reduction is the share of parameters to remove, from 0 to below 1 "
                f"(0.25 removes a quarter), not {self.reduction}."
            )
        _require_seed(self.seed)
        _require_positive(self, "bases", "rank")
        _paths_as_text(self, "calibration", "bases_from")
        require_choice("--effort", self.effort, EFFORTS)
        require_choice("--form", self.form, FORMS)
        require_choice("--share-bases", self.share_bases, SHARING_MODES)
        if self.activation is not None:
            require_choice("--activation", self.activation, ACTIVATIONS)
            if self.form != "mix":
                raise MobeError("--activation belongs to --form mix.")
        of_factors = ("form", "bases", "rank", "share_bases")
        if self.bases_from is not None:
            self._refuse("--bases-from decides the factors' shapes", "reduction", *of_factors)
        if self.bases is not None:
            self._refuse("--bases decides how much is removed", "reduction")
        if self.reduction == 0:
            self._refuse("--reduction 0 factors nothing", *of_factors)

    def _refuse(self, reason: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(CompressOptions, name):
                raise MobeError(f"{reason}. Leave out {_flag(name)}.")

    def with_default_reduction(self) -> CompressOptions:
        """Unless another option decides it."""
        if (self.reduction, self.bases, self.bases_from) != (None, None, None):
            return self
        return replace(self, reduction=DEFAULT_REDUCTION)

    @property
    def mix_activation(self) -> str | None:
        return (self.activation or ACTIVATIONS[0]) if self.form == "mix" else None


@dataclass(frozen=True)
class TuningOptions:
    data: str | None = None  # None is text that the teacher writes
    tokens: int | None = None  # to train on, over all epochs
    epochs: int | None = None
    loss: str = LOSSES[0]
    rate: float = 1.0  # times the usual step size
    batch_tokens: int = 2048
    seed: int = 0
    memory: str | None = None  # None is the fastest mode that fits

    def __post_init__(self) -> None:
        _require_seed(self.seed)
        _require_positive(self, "tokens", "epochs", "rate", "batch_tokens")
        _paths_as_text(self, "data")
        require_choice("--loss", self.loss, LOSSES)
        require_choice("--memory", self.memory or MEMORY_MODES[0], MEMORY_MODES)
        for name, most in _MOST_TUNING.items():
            if (getattr(self, name) or 0) > most:
                raise MobeError(f"{_flag(name)} must be at most {most:,}.")


@dataclass(frozen=True)
class Storage:
    """How an export holds its weights: at a precision, or as well as a size allows."""

    precision: str | None = None
    max_size: int | None = None

    @classmethod
    def of(cls, precision: str | None, max_size: str | int | None) -> Storage:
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


@dataclass(frozen=True)
class Deployment:
    """Where an export is to run."""

    target: str = TARGETS[0]
    stages: int = 1

    def __post_init__(self) -> None:
        require_choice("--target", self.target, TARGETS)
        _require_positive(self, "stages")


ONE_CPU = Deployment()


@dataclass(frozen=True)
class BenchOptions:
    """Every combination of the first three is measured."""

    prompt_tokens: tuple[int, ...] = (512,)
    batch: tuple[int, ...] = (1,)
    threads: tuple[int, ...] = ()  # none is one a core
    steps: int = 32
    rounds: int = 3

    def __post_init__(self) -> None:
        _require_positive(self, "steps", "rounds")
        for name in ("prompt_tokens", "batch", "threads"):
            if min(getattr(self, name), default=1) < 1:
                raise MobeError(f"{_flag(name)} must be at least 1.")
