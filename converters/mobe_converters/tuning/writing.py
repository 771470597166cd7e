"""Text that a model writes itself."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import torch

from mobe_converters.calibration.documents import Document, plain_text, read_documents
from mobe_converters.calibration.windows import TEMPLATE_DATE
from mobe_converters.checkpoints.checkpoint import Checkpoint
from mobe_converters.files import scratch_folder
from mobe_converters.layerwise import sample
from mobe_converters.onnx_export.decoder import write_decoder
from mobe_converters.onnx_export.packing import Packer
from mobe_converters.progress import SILENT, Progress
from mobe_runtime.contract import Metadata
from mobe_runtime.decoder import Decoder
from mobe_runtime.text import TextCodec

FREE = -1  # a place in a window that the model fills
_EXCERPT_TOKENS = 12
_EXCERPT_CHARACTERS = 120
_BARE_SHARE = 0.25  # of the windows start from one random token, which reaches far more subjects


def _opening(document: Document, codec: TextCodec, generator: random.Random) -> list[int]:
    if isinstance(document, list) and codec.has_chat_template:
        question = list(takewhile(lambda message: message["role"] != "assistant", document))
        return codec.encode_chat(question or document, now=TEMPLATE_DATE)
    text = plain_text(document)
    first = generator.randrange(len(text))
    return codec.encode(text[first : first + _EXCERPT_CHARACTERS])[:_EXCERPT_TOKENS]


def openings(
    metadata: Metadata, vocabulary: int, windows: int, length: int, seed: int
) -> torch.Tensor:
    """[windows, length]: questions and excerpts from the built-in corpus, and then `FREE`."""
    codec, generator = TextCodec(metadata), random.Random(seed)
    documents = list(read_documents(None))
    generator.shuffle(documents)
    result = torch.full((windows, length), FREE)
    for number, row in enumerate(result):
        tokens = [generator.randrange(vocabulary)]
        if generator.random() >= _BARE_SHARE:
            tokens = _opening(documents[number % len(documents)], codec, generator) or tokens
        tokens = tokens[-max(1, length // 2) :]
        row[: len(tokens)] = torch.tensor(tokens)
    return result


@contextmanager
def writer(checkpoint: Checkpoint, metadata: Metadata, folder: Path) -> Iterator[Decoder]:
    """The model less its head, at int8 on our own kernels: several times as fast as torch."""
    with scratch_folder(folder):
        path = folder / "writer.onnx"
        write_decoder(checkpoint, path, Packer(checkpoint, "int8"), metadata, SILENT, headless=True)
        yield Decoder(path)


def write_text(
    decoder: Decoder,
    head: Callable[[torch.Tensor], torch.Tensor],
    windows: torch.Tensor,
    seed: int,
    progress: Progress,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The windows with their `FREE` tokens sampled, and what the head read at each token."""
    generator, windows = torch.Generator().manual_seed(seed), windows.clone()
    cache = decoder.new_cache(*windows.shape)
    states: list[torch.Tensor] = []
    for tokens in windows.unbind(1):
        if states:
            drawn = sample(head(states[-1]).softmax(-1), generator)[:, 0].cpu()
            tokens.copy_(torch.where(tokens == FREE, drawn, tokens))
        states.append(torch.from_numpy(decoder.step(cache, tokens.tolist())))
        progress.advance(len(windows))
    return windows, torch.stack(states, 1)
