"""The names of files and tensors. Tensors go by the names of transformers' modules."""

# A type of its own makes transformers refuse a MoBE checkpoint, unless it knows of us. Under the
# family's, it would load with random experts.
MODEL_TYPE = "mobe"
CONFIG_FILE = "config.json"
CARD_FILE = "README.md"
LICENCE_FILE = "LICENSE"
EMBEDDING = "model.embed_tokens.weight"
OUTPUT_HEAD = "lm_head.weight"
HEAD_BIAS = "lm_head.bias"
LAYERS = "model.layers."
TIKTOKEN_FILE = "tiktoken.model"
# Everything but the config and the weights that travels with a model. No code.
COMPANION_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    TIKTOKEN_FILE,
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "generation_config.json",
    LICENCE_FILE,
)


def layer_prefix(layer: int) -> str:
    return f"{LAYERS}{layer}"


def layer_of(name: str) -> int | None:
    number = name.removeprefix(LAYERS).partition(".")[0]
    return int(number) if number.isdecimal() else None


def matrix_name(layer: int, projection: str) -> str:
    """Of one projection of a layer's routed experts."""
    return f"{layer_prefix(layer)}.experts.{projection}"


def matrix_place(name: str) -> tuple[int, str]:
    """The inverse of `matrix_name`."""
    *_, layer, _, projection = name.split(".")
    return int(layer), projection
