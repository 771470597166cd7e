"""Documents to windows of tokens."""

import heapq
import random
from collections.abc import Iterable
from datetime import datetime

import torch

from mobe_converters.calibration.documents import (
    HELD_OUT,
    Document,
    plain_text,
    read_documents,
    read_file,
)
from mobe_runtime.contract import Metadata
from mobe_runtime.errors import MobeError
from mobe_runtime.text import TextCodec

WINDOW = 512
_FEWEST_TOKENS = 32
_AMPLE_TOKENS = 2**20
_MOST_EVALUATED = 2**20  # each token's hidden state stays in memory
_CHARACTERS_PER_TOKEN = 12  # well above any real text's
TEMPLATE_DATE = datetime(2025, 1, 1)  # chat templates print the date; results must not vary by it


def _sample(documents: Iterable[Document], tokens: int, seed: int) -> list[Document]:
    """A shuffled sample from all of the source, in memory that does not grow with it."""
    characters = tokens * _CHARACTERS_PER_TOKEN
    generator = random.Random(seed)
    kept: list[tuple[float, int, int, Document]] = []
    total = 0
    for number, document in enumerate(documents):
        if size := len(plain_text(document).strip()):
            cut = document[:characters] if isinstance(document, str) else document
            heapq.heappush(kept, (-generator.random(), number, size, cut))
            total += size
            while total - kept[0][2] >= characters:
                total -= heapq.heappop(kept)[2]
    return [entry[-1] for entry in sorted(kept, reverse=True)]


def _windows(
    documents: Iterable[Document], metadata: Metadata, vocabulary: int, tokens: int
) -> torch.Tensor:
    codec = TextCodec(metadata)
    stream: list[int] = []
    for document in documents:
        if isinstance(document, list) and codec.has_chat_template:
            stream += codec.encode_chat(document, reply=False, now=TEMPLATE_DATE)
        else:
            stream += codec.encode(plain_text(document)) + metadata.stop_tokens[-1:]
        if len(stream) >= tokens:
            break
    if max(stream, default=0) >= vocabulary:
        raise MobeError(
            f"tokenizer.json gives the token {max(stream)}, but vocab_size in config.json is "
            f"{vocabulary}. They are from different models."
        )
    length = max(1, min(WINDOW, metadata.context_length, len(stream), tokens))
    count = min(len(stream), tokens) // length
    return torch.tensor(stream[: count * length], dtype=torch.long).view(count, length)


def sampled_windows(
    source: str | None,
    metadata: Metadata,
    vocabulary: int,
    tokens: int,
    seed: int,
    option: str = "--calibration",
) -> torch.Tensor:
    """[windows, length], of `tokens` tokens in all or as many as the source has."""
    documents = _sample(read_documents(source, option), tokens, seed)
    windows = _windows(documents, metadata, vocabulary, tokens)
    if windows.numel() < _FEWEST_TOKENS:
        raise MobeError(
            f"{option} {source} has only {windows.numel()} tokens of text. "
            f"About {min(tokens, _AMPLE_TOKENS):,} serve best."
        )
    return windows


def held_out_windows(metadata: Metadata, vocabulary: int, tokens: int) -> torch.Tensor:
    """Built-in text that calibration never sees."""
    return _windows(_sample(read_file(HELD_OUT), tokens, seed=0), metadata, vocabulary, tokens)


def evaluation_windows(
    source: str | None, metadata: Metadata, vocabulary: int, tokens: int
) -> torch.Tensor:
    """From the start of the source and in its order, as published perplexities are measured."""
    if not _FEWEST_TOKENS <= tokens <= _MOST_EVALUATED:
        raise MobeError(
            f"--tokens must be from {_FEWEST_TOKENS} to {_MOST_EVALUATED:,}, not {tokens}."
        )
    if source is None:
        return held_out_windows(metadata, vocabulary, tokens)
    documents = read_documents(source, "--text", piece=tokens * _CHARACTERS_PER_TOKEN)
    windows = _windows(documents, metadata, vocabulary, tokens)
    if windows.numel() < _FEWEST_TOKENS:
        raise MobeError(f"--text {source} has only {windows.numel()} tokens of text.")
    return windows
