"""The commands that need only the runtime. A bundle runs them as `python -m mobe_runtime`."""

import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import click

from mobe_runtime import server
from mobe_runtime.errors import MobeError
from mobe_runtime.generation import GenerationOptions
from mobe_runtime.model import load
from mobe_runtime.server import KEY_VARIABLE, ServerOptions

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

SETTINGS = {"show_default": True, "max_content_width": 100}


class Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except MobeError as error:
            raise click.ClickException(str(error)) from error


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _sampling(name: str, about: str, kind: type = float) -> Decorator:
    return click.option(name, type=kind, show_default="the model's", help=about)


model_file = click.option(
    "--model", required=True, metavar="FILE.onnx", help="From convert or export."
)
placed_model = together(
    model_file,
    click.option(
        "--device", default="cpu", help="cpu, cuda, or one for each stage, such as cuda:2,cuda:3."
    ),
)
_loading = together(
    placed_model,
    click.option("--threads", type=int, show_default="one a core", help="CPU threads."),
)
_generating = together(
    click.option(
        "--max-new-tokens", default=GenerationOptions.max_new_tokens, help="Stop after so many."
    ),
    _sampling("--temperature", "0 is greedy."),
    _sampling("--top-k", "Sample from the K likeliest.", int),
    _sampling("--top-p", "Sample from this much mass."),
    _sampling("--min-p", "Drop tokens below this share of the likeliest."),
    _sampling("--repetition-penalty", "Above 1, tokens that have appeared are less likely."),
    click.option("--stop", multiple=True, metavar="TEXT", help="End before this. Repeatable."),
    click.option("--seed", type=int, help="Makes sampling repeatable."),
)


@click.group(cls=Commands, context_settings=SETTINGS)
def main() -> None:
    """Run a model that mobe-export made."""


def _echo(pieces: Iterable[str]) -> str:
    """Gives all that it printed."""
    text = ""
    for piece in pieces:
        click.echo(piece, nl=False)
        text += piece
    click.echo()
    return text


@main.command(epilog='Example: generate --model mobe.onnx --prompt "Name three rivers."')
@_loading
@click.option("--prompt", required=True, help="The user's message.")
@_generating
@click.option("--raw", is_flag=True, help="Continue the prompt, without the chat template.")
def generate(model: str, prompt: str, threads: int | None, device: str, **options: Any) -> None:
    """Print the model's answer as it is made."""
    _echo(load(model, threads, device).stream(prompt, **options))


@main.command(epilog='Example: chat --model mobe.onnx --system "Answer briefly."')
@_loading
@click.option("--system", metavar="TEXT", help="The system message.")
@_generating
def chat(model: str, system: str | None, threads: int | None, device: str, **options: Any) -> None:
    """Talk with the model. /reset forgets the chat, Ctrl-C drops an answer, and Ctrl-D ends."""
    loaded = load(model, threads, device)
    opening = [{"role": "system", "content": system}] if system else []
    messages = opening
    loaded.start([{"role": "user", "content": ""}], GenerationOptions(**options))  # refuses now
    with suppress(ImportError):
        import readline  # noqa: F401 - gives input() its line editing
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line == "/reset":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                reply = _echo(loaded.stream(asked, **options))
                messages = [*asked, {"role": "assistant", "content": reply}]
            except KeyboardInterrupt:
                click.echo()
            except MobeError as error:
                click.echo(f"Error: {error} /reset starts afresh.", err=True)


@main.command(epilog="Example: serve --model mobe.onnx --port 8000")
@_loading
@click.option("--host", default=ServerOptions.host, help="Any but loopback needs a key.")
@click.option("--port", default=ServerOptions.port, help="0 takes any that is free.")
@click.option("--api-key", envvar=KEY_VARIABLE, show_envvar=True, help="That clients must send.")
@click.option("--slots", default=ServerOptions.slots, help="Requests that generate together.")
@click.option("--queue", default=ServerOptions.queue, help="More that may wait.")
@click.option("--context", default=ServerOptions.context, help="Tokens in a request, at most.")
def serve(**arguments: Any) -> None:
    """Serve the model to OpenAI's clients."""
    server.serve(**arguments)
