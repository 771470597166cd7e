"""OpenAI's requests, answers and errors. A field that is not declared here is refused."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from mobe_runtime.generation import MOST_LOGPROBS, GenerationOptions, Logprob
from mobe_runtime.model import Prompt
from mobe_runtime.sampling import Sampling
from mobe_runtime.text import TextCodec

Json = dict[str, Any]
Count = Annotated[int, Field(ge=1)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Clients send null for what they leave out."""
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class _StreamOptions(_Strict):
    include_usage: bool = False


class Body(_Strict):
    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    model: str = ""  # there is only one
    user: str = ""
    n: Literal[1] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: Count | None = None
    seed: int | None = None
    stop: str | list[str] = []
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    @classmethod
    def parse(cls, text: bytes) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"])) or None
            if fault["type"] == "extra_forbidden":
                message = f"{place} is not supported."
                raise Refusal(400, message, place, "unsupported_parameter") from None
            raise Refusal(400, f"{place or 'The body'}: {fault['msg']}.", place) from None

    def _options(self, tokens: int, logprobs: int | None) -> GenerationOptions:
        sampling = {each.name: getattr(self, each.name) for each in fields(Sampling)}
        seed = self.seed and self.seed % 2**64
        return GenerationOptions(
            tokens, seed=seed, raw=True, stop=self.stop, logprobs=logprobs, **sampling
        )

    @property
    def wanted_tokens(self) -> int | None:
        return self.max_tokens

    @abstractmethod
    def prompts(self) -> list[Prompt]: ...

    @abstractmethod
    def options(self, context: int) -> GenerationOptions: ...

    @abstractmethod
    def choice(self, text: str, logprobs: Sequence[Logprob], codec: TextCodec, first: bool) -> Json:
        """All of an answer, or a chunk of a stream."""


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]

    def plain(self) -> dict[str, str]:
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        return {"role": self.role.replace("developer", "system"), "content": text}


class ChatBody(Body):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    messages: list[_Message]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @property
    def wanted_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def prompts(self) -> list[Prompt]:
        return [[message.plain() for message in self.messages]]

    def options(self, context: int) -> GenerationOptions:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        alternatives = self.top_logprobs if self.logprobs else None
        return self._options(self.wanted_tokens or context, alternatives)

    def choice(self, text: str, logprobs: Sequence[Logprob], codec: TextCodec, first: bool) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": codec.token_text(token), "logprob": logprob, "bytes": None}

        entries = [
            entry(token, logprob) | {"top_logprobs": [entry(*each) for each in likeliest]}
            for token, logprob, likeliest in logprobs
        ]
        message = {"content": text} | ({"role": "assistant"} if first else {})
        return {
            "delta" if self.stream else "message": message,
            "logprobs": {"content": entries} if self.logprobs else None,
        }


class CompletionBody(Body):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    prompt: str | Annotated[list[str], Field(min_length=1)]
    logprobs: Alternatives | None = None
    echo: Literal[False] = False

    def prompts(self) -> list[Prompt]:
        return [self.prompt] if isinstance(self.prompt, str) else [*self.prompt]

    def options(self, context: int) -> GenerationOptions:
        return self._options(self.max_tokens or 16, self.logprobs)

    def choice(self, text: str, logprobs: Sequence[Logprob], codec: TextCodec, first: bool) -> Json:
        columns = {
            "tokens": [codec.token_text(each.token) for each in logprobs],
            "token_logprobs": [each.logprob for each in logprobs],
            "top_logprobs": [
                {codec.token_text(token): value for token, value in each.likeliest}
                for each in logprobs
            ],
        }
        return {"text": text, "logprobs": None if self.logprobs is None else columns}
