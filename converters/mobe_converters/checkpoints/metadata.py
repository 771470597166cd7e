"""A checkpoint's tokenizer, chat template and generation settings."""

from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.checkpoints.kimi_tokenizer import tiktoken_tokenizer
from mobe_converters.checkpoints.names import LICENCE_FILE, TIKTOKEN_FILE
from mobe_converters.files import read_json
from mobe_runtime.contract import Metadata
from mobe_runtime.errors import MobeError


def _load_tokenizer(checkpoint: Checkpoint) -> Any:
    folder = checkpoint.folder
    files = checkpoint.companions()
    # With no vocabulary transformers makes an empty tokenizer, and says nothing.
    vocabularies = {file.name for file in files} & {"tokenizer.json", "vocab.json", TIKTOKEN_FILE}
    if not vocabularies:
        raise MobeError(f"{folder / 'tokenizer.json'} is missing.")
    for file in files:
        if file.suffix == ".json":
            read_json(file)  # names the file that is cut short, which transformers does not
    try:
        if vocabularies == {TIKTOKEN_FILE}:
            return tiktoken_tokenizer(folder)
        if checkpoint.family.hosted:  # the host's class would split text by its own rules
            return PreTrainedTokenizerFast.from_pretrained(folder)
        return AutoTokenizer.from_pretrained(
            folder, config=checkpoint.config, trust_remote_code=False
        )
    except Exception as error:  # tokenizers raises bare exceptions
        cause = str(error).partition("\n")[0]
        raise MobeError(f"Cannot load the tokenizer in {folder}: {cause}") from error


def _token_ids(value: int | list[int] | None) -> list[int]:
    return [value] if isinstance(value, int) else value or []


@lru_cache(maxsize=2)  # a command has at most a model and its original
def read_metadata(checkpoint: Checkpoint) -> Metadata:
    tokenizer = _load_tokenizer(checkpoint)
    path = checkpoint.folder / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    stops = _token_ids(generation.get("eos_token_id", checkpoint.config.eos_token_id))
    sampling = {"temperature": 0.0}
    if generation.get("do_sample"):
        # What transformers assumes where the file is silent.
        defaults = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
        given = {key: generation[key] for key in defaults if generation.get(key) is not None}
        sampling = defaults | given
        sampling |= {"min_p": generation["min_p"]} if generation.get("min_p") else {}
    if generation.get("repetition_penalty") not in (None, 1):
        sampling["repetition_penalty"] = generation["repetition_penalty"]
    template = tokenizer.chat_template
    return Metadata(
        tokenizer=tokenizer.backend_tokenizer.to_str(),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        special_tokens={name: str(token) for name, token in tokenizer.special_tokens_map.items()},
        stop_tokens=list(dict.fromkeys(stops + _token_ids(tokenizer.eos_token_id))),
        sampling=sampling,
        context_length=checkpoint.config.max_position_embeddings,
    )


def licence_text(checkpoint: Checkpoint) -> str:
    path = checkpoint.folder / LICENCE_FILE
    return path.read_text("utf-8-sig", errors="replace") if path.is_file() else ""


def same_tokens(first: Metadata, second: Metadata) -> bool:
    ours, theirs = (Tokenizer.from_str(each.tokenizer).get_vocab() for each in (first, second))
    return bool(ours == theirs)
