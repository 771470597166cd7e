"""What an exported file promises, for its writer and its readers. docs/formats.md describes it."""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from mobe_runtime.errors import MobeError

FORMAT_VERSION = 2
_VERSION_KEY = "mobe.format_version"
TARGET_KEY = "mobe.target"
STAGES_KEY = "mobe.stages"
CARD_KEY = "mobe.card"

# Earlier releases copy Split's and Concat's sizes from the host, which a captured graph would then
# read after they are gone.
CUDA_REQUIREMENT, CUDA_RELEASE = "onnxruntime-gpu[cuda,cudnn]>=1.32", (1, 32)

DOMAIN = "ai.mobe"
DOMAIN_VERSION = 1
EXPERTS_OP = "MoBEExperts"
ATTENTION_OP = "MoBEAttention"
LARGEST_HEAD = 576
LINEAR_OP = "MoBELinear"
LOOKUP_OP = "MoBELookup"
TILE = 32  # packed matrices are made of square tiles of this side

# The operators' inputs, in order. runtime/kernels/operators.cpp reads the same.
MATRIX_INPUTS = ("weight", "scale", "levels")
PROJECTION_INPUTS = (*MATRIX_INPUTS, *(f"pool_{name}" for name in MATRIX_INPUTS), "usage")
LINEAR_INPUTS = ("hidden", *MATRIX_INPUTS)
LOOKUP_INPUTS = ("ids", *MATRIX_INPUTS)
ATTENTION_INPUTS = ("query", "key", "value", "past_key", "past_value", "last", "bias", "sinks")
EXPERTS_INPUTS = (
    "hidden",
    "experts",
    "routing",
    *(f"{name}_{part}" for name in ("gate", "up", "down") for part in PROJECTION_INPUTS),
    "biases",
)

INPUT_IDS = "input_ids"
ATTENTION_MASK = "attention_mask"
POSITION_IDS = "position_ids"
LOGITS_TO_KEEP = "logits_to_keep"
PLANNED_LENGTH = "planned_length"
LOGITS = "logits"
PAST = "past_key_values."
PRESENT = "present."


def data_path(model: Path) -> Path:
    return model.with_name(f"{model.name}.data")


def stages_text(graphs: Sequence[bytes]) -> str:
    return " ".join(base64.b64encode(zlib.compress(graph)).decode() for graph in graphs)


def later_stages(properties: Mapping[str, str], path: Path) -> list[bytes]:
    """The models that follow the file's own."""
    try:
        return [
            zlib.decompress(base64.b64decode(each))
            for each in properties.get(STAGES_KEY, "").split()
        ]
    except (ValueError, zlib.error) as error:
        raise MobeError(f"The stages of {path} are damaged: {error}.") from error


@dataclass(frozen=True)
class Metadata:
    """All that generating needs beside the graph. It travels in the model's metadata."""

    tokenizer: str  # the text of a tokenizer.json
    chat_template: str | None
    special_tokens: dict[str, str]  # bos_token and the like, for the template
    stop_tokens: list[int]
    sampling: dict[str, float]  # the model's own defaults
    context_length: int

    def to_properties(self) -> dict[str, str]:
        fields = {f"mobe.{key}": json.dumps(value) for key, value in asdict(self).items()}
        return {_VERSION_KEY: str(FORMAT_VERSION)} | fields

    @classmethod
    def from_properties(cls, properties: Mapping[str, str], path: Path) -> Metadata:
        version = properties.get(_VERSION_KEY)
        if version is None:
            raise MobeError(f"{path} was not made by mobe-export: it has no {_VERSION_KEY}.")
        if version != str(FORMAT_VERSION):
            remedy = "Export it again" if version == "1" else "Upgrade mobe-export"
            raise MobeError(
                f"{path} has format version {version}, and this release reads version "
                f"{FORMAT_VERSION}. {remedy}."
            )
        try:
            return cls(
                **{key: json.loads(properties[f"mobe.{key}"]) for key in cls.__annotations__}
            )
        except (KeyError, ValueError) as error:
            raise MobeError(f"The metadata of {path} is damaged: {error}.") from error
