"""A tiktoken vocabulary with no tokenizer.json, against tiktoken itself."""

import base64
import json

import pytest
import tiktoken
from tiktoken._educational import bpe_train

from mobe_converters.calibration.documents import plain_text, read_documents
from mobe_converters.checkpoints.kimi_tokenizer import PATTERN
from mobe_converters.checkpoints.metadata import read_metadata
from mobe_converters.checkpoints.sources import open_folder
from mobe_runtime.text import TextCodec
from tests import tiny

SIZE = 400
SPECIALS = {"[BOS]": SIZE, "[EOS]": SIZE + 1, "<|im_end|>": SIZE + 2, "[PAD]": SIZE + 255}


@pytest.fixture
def texts():
    excerpts = [plain_text(document)[:60] for document in read_documents(None)]
    return [*excerpts[::3], "He'S 12345 汉字ABCdef\r\n\r\n  \t x 🙂<|im_end|>[PAD]"]


def test_it_splits_text_as_tiktoken_does(source, texts):
    ranks = bpe_train("".join(texts[::2]), SIZE, PATTERN.replace(r"&&[^\p{Han}]", ""), None)
    lines = (base64.b64encode(token) + b" %d\n" % rank for token, rank in ranks.items())
    (source / "tiktoken.model").write_bytes(b"".join(lines))
    (source / "tokenizer.json").unlink()
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {number: {"content": text} for text, number in SPECIALS.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (source / "tokenizer_config.json").write_text(json.dumps(settings))

    metadata = read_metadata(open_folder(source))
    theirs = tiktoken.Encoding("", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=SPECIALS)
    codec = TextCodec(metadata)
    for text in texts:
        assert codec.encode(text) == theirs.encode(text, allowed_special="all")
    assert SPECIALS["[EOS]"] in metadata.stop_tokens and metadata.chat_template == tiny.TEMPLATE
