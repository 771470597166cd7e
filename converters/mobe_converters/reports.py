"""What the commands return. `--json` prints these fields."""

from dataclasses import dataclass

from mobe_converters.options import size_words


def aligned(rows: dict[str, str]) -> str:
    return "\n".join(f"{name:<11} {value}" for name, value in rows.items())


@dataclass(frozen=True)
class Agreement:
    """Of a model with a reference, on the same text."""

    tokens: int
    kl: float  # mean, in nats a token
    top1: float  # the share of positions with the same likeliest token
    logit_error: float  # each position's largest difference over its range; the median
    perplexity: float
    reference_perplexity: float


@dataclass(frozen=True)
class RoutingShift:
    layer: int
    changed: float  # the share of the original's choices of an expert that are no longer made
    usage: float  # the share of the layer's load that has moved: total variation distance


@dataclass(frozen=True)
class TaskScore:
    task: str
    metric: str  # as lm-evaluation-harness names it
    value: float
    reference_value: float


@dataclass(frozen=True)
class Evaluation:
    quality: Agreement
    routing: list[RoutingShift]
    tasks: list[TaskScore]


@dataclass(frozen=True)
class LayerProfile:
    layer: int
    redundancy: dict[str, float]  # by projection: the share of squared weight in one shared basis
    evenness: float  # the effective number of experts in use, over their number
    busiest: float  # the largest load, over the mean
    dependence: float  # the first-order KL of dropping the routed experts


@dataclass(frozen=True)
class Prediction:
    options: str  # of `convert`
    precision: str
    reduction: float
    bytes: int  # of both files, at most
    bytes_per_token: int  # that decoding reads
    kl: float


@dataclass(frozen=True)
class Analysis:
    source_bytes: int
    parameters: int
    calibration_tokens: int
    unrelated_redundancy: float  # that of many experts with nothing in common
    layers: list[LayerProfile]
    likeness: dict[str, list[list[float]]]  # by projection: of each layer's bases to each other's
    options: list[Prediction]  # for each reduction and precision
    best_by_size: list[Prediction]
    recommendation: str


@dataclass(frozen=True)
class TuningPoint:
    tokens: int  # trained on so far
    kl: float  # on the validation text


@dataclass(frozen=True)
class Tuning:
    curve: list[TuningPoint]  # from the start
    kl: float  # of the model as it was written


@dataclass(frozen=True)
class Estimate:
    """What a conversion should need. Memory is each process's, and time leaves out the download."""

    original_parameters: int
    parameters: int
    source_bytes: int
    download_bytes: int
    output_bytes: int
    work_bytes: int
    memory_bytes: int
    gpu_memory_bytes: int
    seconds: float
    shortfalls: list[str]  # for any of which the conversion would be refused

    def describe(self) -> str:
        on_gpu = f", and {size_words(self.gpu_memory_bytes)} on the GPU" * bool(
            self.gpu_memory_bytes
        )
        minutes = max(1, round(self.seconds / 60))
        rows = {
            "Parameters": f"{self.parameters:,} of {self.original_parameters:,}",
            "Download": f"{size_words(self.download_bytes)} of {size_words(self.source_bytes)}",
            "Disk": f"{size_words(self.output_bytes)} of output, and "
            f"{size_words(self.work_bytes)} of work files",
            "Memory": f"about {size_words(self.memory_bytes)}{on_gpu}",
            "Time": f"roughly {minutes} min" if minutes < 120 else f"roughly {minutes / 60:,.0f} h",
        }
        return aligned(rows)


@dataclass(frozen=True)
class Report:
    output: str
    source_bytes: int
    output_bytes: int
    original_parameters: int
    parameters: int
    reduction: float
    precision: str | None = None  # of an ONNX file
    parity: Agreement | None = None  # of the ONNX file with the checkpoint that it holds
    quality: Agreement | None = None  # of the ONNX file with the source
    tuning: Tuning | None = None
    left_out: tuple[str, ...] = ()  # of the source's tensors, those that the model does not use


@dataclass(frozen=True)
class Timing:
    """Of one process."""

    prompt_tokens: int
    batch: int
    threads: int | None
    load_seconds: float
    first_token_seconds: float  # from the loaded model, with nothing warmed up
    prefill_speed: float  # tokens a second
    decode_speed: float  # over all the sequences
    peak_bytes: int  # resident on the host, mapped weights included


@dataclass(frozen=True)
class Benchmark:
    timings: list[Timing]


@dataclass(frozen=True)
class Bundle:
    output: str
    output_bytes: int
    loads_in_genai: bool
