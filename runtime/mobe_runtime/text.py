"""Text to tokens and back, with the model's chat template."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from mobe_runtime.contract import Metadata
from mobe_runtime.errors import MobeError

Message = Mapping[str, Any]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - jinja2 declares it so

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class TextCodec:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._tokenizer = Tokenizer.from_str(metadata.tokenizer)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    @cached_property
    def _template(self) -> Template:
        # A template comes with the checkpoint, so it must not reach Python.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        # Jinja's own filter escapes for HTML, which models were not trained on.
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        return environment.from_string(self._metadata.chat_template or "")

    @property
    def has_chat_template(self) -> bool:
        return bool(self._metadata.chat_template)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise MobeError(f"The text is not valid UTF-8 at character {error.start}.") from error
        # As a batch, which lets other threads run meanwhile.
        (encoded,) = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoded.ids)

    def encode_chat(
        self, messages: Sequence[Message], reply: bool = True, now: datetime | None = None
    ) -> list[int]:
        """With `reply`, it ends where the assistant's answer starts."""
        if not self.has_chat_template:
            raise MobeError("This model has no chat template. Give it plain text to continue.")
        if not messages or not all(map(is_message, messages)):
            raise MobeError('A chat needs messages that each have a "role" and a "content" string.')
        try:
            text = self._template.render(
                messages=messages,
                add_generation_prompt=reply,
                tools=None,
                documents=None,
                raise_exception=_refuse,
                strftime_now=(now or datetime.now()).strftime,
                **self._metadata.special_tokens,
            )
        except (TemplateError, TypeError) as error:
            raise MobeError(f"The model's chat template failed: {error}") from error
        return self.encode(text, add_special_tokens=False)

    def decoder(self, prompt: Sequence[int]) -> Callable[[int], str]:
        """From each new token in turn to the text that it completes, in whole characters."""
        # Some tokenizers drop the first token's space unless they see what came before.
        stream = DecodeStream(ids=list(prompt[-8:]), skip_special_tokens=True)
        return lambda token: stream.step(self._tokenizer, token) or ""

    def token_text(self, token: int) -> str:
        return str(self._tokenizer.decode([token], skip_special_tokens=False))
