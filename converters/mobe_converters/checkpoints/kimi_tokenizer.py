"""Kimi's tokenizer, which is a tiktoken vocabulary with Python code that we do not run."""

import base64
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from mobe_converters.checkpoints.names import TIKTOKEN_FILE
from mobe_converters.files import read_json

_CLASS = "TikTokenTokenizer"
_RESERVED_TOKENS = 256  # after the vocabulary
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_PIECES = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
PATTERN = "|".join(_PIECES)


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """tiktoken's own reader caches a file by its path, and would miss a change to it."""
        lines = map(bytes.split, Path(tiktoken_url).read_bytes().strip().splitlines())
        return {base64.b64decode(token): int(rank) for token, rank in lines}


def tiktoken_tokenizer(folder: Path) -> Any:
    settings, path = read_json(folder / "tokenizer_config.json"), str(folder / TIKTOKEN_FILE)
    if settings.get("tokenizer_class") != _CLASS:
        raise ValueError(f"{TIKTOKEN_FILE} is read only for Kimi's tokenizer_class, {_CLASS}")
    first, added = len(_Converter.load_tiktoken_bpe(path)), settings["added_tokens_decoder"]
    numbers = range(first, max(first + _RESERVED_TOKENS, 1 + max(map(int, added))))
    unnamed = {number: {"content": f"<|reserved_token_{number}|>"} for number in numbers}
    specials = [added.get(str(number), entry)["content"] for number, entry in unnamed.items()]
    converter: Any = _Converter  # it has no annotations
    backend = converter(path, PATTERN, extra_special_tokens=specials).converted()
    template = folder / "chat_template.jinja"
    if template.exists():
        settings["chat_template"] = template.read_text("utf-8-sig")
    kept = ("bos_token", "eos_token", "unk_token", "pad_token", "chat_template")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, **{key: settings[key] for key in kept if settings.get(key)}
    )
