"""KL of ONNX files from the original model, on four kinds of test text."""

import json
import sysconfig
from pathlib import Path

import click
import torch

from mobe_converters.checkpoints.metadata import read_metadata
from mobe_converters.checkpoints.sources import open_source
from mobe_converters.devices import choose_device
from mobe_converters.evaluation.runs import CheckpointRun, OnnxRun
from mobe_converters.evaluation.scores import agreement
from mobe_converters.progress import SILENT
from mobe_runtime.decoder import Decoder
from mobe_runtime.text import TextCodec

WINDOW = 512
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def cut(codec: TextCodec, text: str, count: int, spread: bool = False) -> torch.Tensor:
    tokens = torch.tensor(codec.encode(text))
    windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)
    return windows[:: len(windows) // count if spread else 1][:count]


def standard_library_code() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[1::10]
    return "\n".join(file.read_text("utf-8")[2000:8000] for file in files)


def worked_problems(path: Path) -> str:
    problems = map(json.loads, path.read_text("utf-8").splitlines())
    return "\n\n".join(f"{problem['question']}\n{problem['answer']}" for problem in problems)


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True, type=FILE)
@click.option("--original", required=True, help="A folder or a hub id.")
@click.option("--prose", required=True, type=FILE, help="WikiText-2's test set.")
@click.option("--chat", required=True, type=FILE, help="The original's answers, as text.")
@click.option("--maths", required=True, type=FILE, help="GSM8K's test set, as JSON Lines.")
@click.option("--also", multiple=True, type=FILE, help="Other text: a column, outside the mean.")
def main(
    models: tuple[Path, ...],
    original: str,
    prose: Path,
    chat: Path,
    maths: Path,
    also: tuple[Path, ...],
) -> None:
    checkpoint = open_source(original)
    codec = TextCodec(read_metadata(checkpoint))
    texts = {
        "prose": cut(codec, prose.read_text("utf-8"), 8),
        "chat": cut(codec, chat.read_text("utf-8"), 3),
        "code": cut(codec, standard_library_code(), 4, spread=True),
        "maths": cut(codec, worked_problems(maths), 3),
    }
    kinds = len(texts)
    texts |= {file.name: cut(codec, file.read_text("utf-8"), 2, spread=True) for file in also}
    references = [
        CheckpointRun(checkpoint, windows, choose_device(None), kind, SILENT)
        for kind, windows in texts.items()
    ]
    print(f"| model | {' | '.join(texts)} | mean KL | top-1 |\n{'|---' * (len(texts) + 3)}|")
    for model in models:
        decoder = Decoder(model)
        results = [
            agreement(OnnxRun(decoder, windows), reference, windows, SILENT)
            for windows, reference in zip(texts.values(), references, strict=True)
        ]
        divergences = [result.kl for result in results]
        cells = [f"{kl:.4f}" for kl in (*divergences, sum(divergences[:kinds]) / kinds)]
        top1 = sum(result.top1 for result in results[:kinds]) / kinds
        print(f"| {model} | {' | '.join(cells)} | {top1:.1%} |")


if __name__ == "__main__":
    main()
