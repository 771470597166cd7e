"""Documents from a text file, a JSON Lines file, a hub data set or the built-in corpus."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from mobe_runtime.errors import MobeError
from mobe_runtime.text import Message, is_message

Document = str | list[Message]

CORPUS = Path(__file__).parent / "corpus"
HELD_OUT = Path(__file__).parent / "held_out.jsonl"

_JSON_LINES = (".jsonl", ".ndjson")
_TABLES = (".json", ".csv", ".tsv", ".parquet", ".gz", ".zip")
_PIECE_CHARACTERS = 4096
_LINE_LIMIT = 64 * 2**20
_DATASET_ROWS = 20_000
_DATASET = re.compile(r"([\w.-]+/[\w.-]+)(?::([^:]*))?(?::([^:]+))?")


def plain_text(document: Document) -> str:
    if isinstance(document, str):
        return document
    return "\n\n".join(message["content"] for message in document)


def read_documents(
    source: str | None, option: str = "--calibration", piece: int = _PIECE_CHARACTERS
) -> Iterator[Document]:
    """None is the built-in corpus. A file wins over a data set of the same name.

    Plain text comes in pieces of about `piece` characters.
    """
    if source is None:
        for file in sorted(CORPUS.glob("*.jsonl")):
            yield from read_file(file)
        return
    path = Path(source).expanduser()
    dataset = _DATASET.fullmatch(source)
    is_file = path.exists() or path.suffix.lower() in (".txt", *_JSON_LINES, *_TABLES)
    if dataset and not is_file:
        yield from _read_dataset(option, *dataset.groups())
    else:
        yield from read_file(path, piece)


def read_file(path: Path, piece: int = _PIECE_CHARACTERS) -> Iterator[Document]:
    if path.suffix.lower() in _TABLES:
        raise MobeError(f"{path}: text files are plain text, or JSON Lines named .jsonl.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            is_json_lines = path.suffix.lower() in _JSON_LINES
            yield from _json_lines(file, path) if is_json_lines else _pieces(file, path, piece)
    except UnicodeDecodeError as error:
        raise MobeError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise MobeError(f"Cannot read the text file {path}: {error.strerror}.") from error


def _pieces(file: TextIO, path: Path, size: int) -> Iterator[Document]:
    while piece := file.read(size) + file.readline(_PIECE_CHARACTERS):
        if "\0" in piece:
            raise MobeError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
        if piece.strip():
            yield piece.strip("\n")


def _json_lines(file: TextIO, path: Path) -> Iterator[Document]:
    for number, line in enumerate(iter(lambda: file.readline(_LINE_LIMIT), ""), start=1):
        where = f"{path}, line {number}"
        if len(line) == _LINE_LIMIT:
            raise MobeError(f"{where} is longer than {_LINE_LIMIT:,} characters.")
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "nested too deeply")
                raise MobeError(f"{where} is not valid JSON: {cause}.") from error
            yield _document(record, where)


def _document(record: Any, where: str) -> Document:
    match record:
        case {"messages": [_, *_] as messages} if all(map(is_message, messages)):
            # Chat templates pass over a role that they do not know, without a word.
            return [message | {"role": message["role"].strip().lower()} for message in messages]
        case {"text": str(text)} | {"content": str(text)}:
            return text
    raise MobeError(
        f'{where} needs a "text" string, or "messages" that each have a "role" and a '
        '"content" string.'
    )


def _read_dataset(
    option: str, name: str, config: str | None, split: str | None
) -> Iterator[Document]:
    from datasets import load_dataset  # takes seconds, and most runs do without

    try:
        # Never another split by default: it could be the one that the model is judged on.
        rows = load_dataset(name, config or None, split=split or "train", streaming=True)
        for number, row in enumerate(islice(rows, _DATASET_ROWS), start=1):
            yield _document(row, f"The data set {name}, row {number}")
    except MobeError:
        raise
    except Exception as error:  # datasets lets its readers' and the network's errors through
        cause = " ".join(str(error).split())
        raise MobeError(
            f"{option} {name} is not a file, and loading it as a data set "
            f"(OWNER/NAME[:CONFIG[:SPLIT]]) failed: {cause}"
        ) from error
