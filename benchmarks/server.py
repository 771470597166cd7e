"""Tokens a second that `serve` and llama.cpp's server give concurrent clients, in turns."""

import asyncio
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from openai import APIConnectionError, AsyncOpenAI, InternalServerError, OpenAI

from llama import engines, llama_settings
from mobe_converters.calibration.documents import HELD_OUT, plain_text, read_file

CONTEXT = 1024
PROMPT_CHARACTERS = 400


@contextmanager
def serving(
    program: Path, model: Path, setting: str, clients: int, threads: int
) -> Iterator[tuple[str, str]]:
    """Gives the address, and the model's name there."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "mobe_runtime",
        "serve",
        "--slots",
        clients,
        "--context",
        CONTEXT,
    ]
    if model.suffix == ".gguf":
        command = [
            program,
            "--parallel",
            clients,
            "--ctx-size",
            clients * CONTEXT,
            *setting.split(),
        ]
    command += ["--model", model, "--port", port, "--threads", threads]
    address = f"http://127.0.0.1:{port}/v1"
    with subprocess.Popen(
        [*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            yield address, _name_when_ready(address, server)
        finally:
            server.terminate()


def _name_when_ready(address: str, server: subprocess.Popen[bytes]) -> str:
    while server.poll() is None:
        try:
            return OpenAI(base_url=address, api_key="none").models.list().data[0].id
        except APIConnectionError, InternalServerError:
            time.sleep(0.2)
    raise click.ClickException(f"The server stopped: {server.args!r}")


async def speed(address: str, name: str, passages: list[str], clients: int, tokens: int) -> float:
    """Each client streams one answer after another, until no passage is left."""
    client, waiting = AsyncOpenAI(base_url=address, api_key="none"), iter(passages)

    async def ask() -> int:
        total = 0
        for passage in waiting:
            chunks = await client.chat.completions.create(
                model=name,
                messages=[{"role": "user", "content": f"{passage}\n\nExplain this at length."}],
                max_tokens=tokens,
                temperature=0,
                stream=True,
                stream_options={"include_usage": True},
            )
            total += sum([chunk.usage.completion_tokens async for chunk in chunks if chunk.usage])
        return total

    started = time.perf_counter()
    async with client:
        counts = await asyncio.gather(*(ask() for _ in range(clients)))
    return sum(counts) / (time.perf_counter() - started)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("program", type=click.Path(exists=True, path_type=Path))
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@llama_settings
@click.option("--clients", default=8)
@click.option("--requests", default=16)
@click.option("--tokens", default=128, help="In an answer, at most.")
@click.option("--threads", default=2)
@click.option("--rounds", default=3)
def main(
    program: Path,
    models: tuple[Path, ...],
    settings: tuple[str, ...],
    clients: int,
    requests: int,
    tokens: int,
    threads: int,
    rounds: int,
) -> None:
    """PROGRAM is llama-server. Ratios are to the best of the GGUF files and settings."""
    text = " ".join(map(plain_text, read_file(HELD_OUT)))
    passages = [text[i * PROMPT_CHARACTERS :][:PROMPT_CHARACTERS] for i in range(requests + 1)]
    peers, ours = engines(models, settings)
    speeds = defaultdict(list)
    for engine in (peers + ours) * rounds:
        with serving(program, *engine, clients, threads) as server:
            asyncio.run(speed(*server, passages[:1], 1, 8))  # brings the weights into memory
            speeds[engine].append(asyncio.run(speed(*server, passages[1:], clients, tokens)))
    medians = {engine: statistics.median(each) for engine, each in speeds.items()}
    peer = max(medians[each] for each in peers)
    print("| model | tokens written /s | ratio |\n|---|---|---|")
    for (model, setting), each in medians.items():
        print(f"| {model.stem} {setting} | {each:.0f} | {each / peer:.2f} |")


if __name__ == "__main__":
    main()
