import json
import re
from collections import Counter

import pytest
import torch

from mobe_converters.calibration.documents import HELD_OUT, read_documents, read_file
from mobe_converters.calibration.windows import sampled_windows
from mobe_converters.checkpoints.metadata import read_metadata
from mobe_converters.checkpoints.sources import open_folder
from mobe_runtime import MobeError
from tests import tiny

TEXT = "Ein Bär ging über die Brücke.\n山の上に雪が降った。\nThen it went home again.\n" * 2
CHAT = [
    {"role": "user", "content": "Why is the sky blue?"},
    {"role": "assistant", "content": "Air."},
]
LINES = f"{json.dumps({'text': TEXT})}\n{json.dumps({'messages': CHAT})}\n"


@pytest.fixture(scope="module")
def windows(granite):
    metadata = read_metadata(open_folder(granite))
    return lambda source, tokens=4096, seed=0: sampled_windows(
        str(source), metadata, 261, tokens, seed
    )


def phrases(documents, length=12):
    """In how many documents each run of so many words stands."""
    counts = Counter()
    for document in documents:
        text = document if isinstance(document, str) else " ".join(m["content"] for m in document)
        words = re.findall(r"\w+", text)
        counts.update({tuple(words[i : i + length]) for i in range(len(words) - length)})
    return counts


def test_the_corpus_has_no_repeats_and_shares_nothing_with_the_held_out_text():
    corpus = phrases(read_documents(None))
    assert len(corpus) > 40_000
    assert max(corpus.values()) == 1
    assert not corpus.keys() & phrases(read_file(HELD_OUT)).keys()


@pytest.mark.parametrize(("name", "content"), [("my notes.txt", TEXT), ("my notes.JSONL", LINES)])
def test_a_file_saved_on_windows_gives_the_same_tokens(windows, tmp_path, name, content):
    clean, saved = tmp_path / f"clean {name}", tmp_path / name
    clean.write_bytes(content.encode())
    saved.write_bytes(f"\n{content}\n\n".replace("\n", "\r\n").encode("utf-8-sig"))
    assert torch.equal(windows(saved), windows(clean))


@pytest.mark.parametrize("role", ["user", " User"])
def test_messages_go_through_the_chat_template(windows, tmp_path, role):
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": CHAT}).replace("user", role))
    text = tiny.tokenizer().decode(windows(tmp_path / "chat.jsonl")[0])
    assert text == "<user>Why is the sky blue?<end><assistant>Air.<end>"


def test_a_long_file_is_sampled_from_end_to_end(windows, tmp_path):
    rows = (json.dumps({"text": f"row {number} of the file"}) for number in range(20_000))
    (tmp_path / "long.jsonl").write_text("\n".join(rows))
    sample = windows(tmp_path / "long.jsonl", tokens=1024)
    numbers = [int(n) for n in re.findall(r"row (\d+) ", tiny.tokenizer().decode(sample.flatten()))]
    assert sample.shape == (8, 128) and min(numbers) < 4_000 and max(numbers) > 16_000
    assert not torch.equal(sample, windows(tmp_path / "long.jsonl", tokens=1024, seed=1))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("absent.txt", None, "No such file"),
        ("empty.txt", b"\n \n", "only 0 tokens"),
        ("wide.txt", TEXT.encode("utf-16"), "not UTF-8"),
        ("wide-no-mark.txt", "plain words".encode("utf-16-le"), "not UTF-8"),
        ("cut.jsonl", LINES[:-9].encode(), "line 2 is not valid JSON"),
        ("deep.jsonl", b"[" * 100_000, "line 1 is not valid JSON"),
        ("keys.jsonl", b'{"prompt": "Hello"}', 'line 1 needs a "text"'),
        ("table.parquet", b"PAR1", "plain text, or JSON Lines"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(windows, tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(MobeError, match=f"{name}.*{cause}"):
        windows(tmp_path / name)
