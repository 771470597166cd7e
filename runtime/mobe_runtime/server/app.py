"""The routes, and the checks that come before them."""

import json
import time
from asyncio import Task, create_task
from collections.abc import AsyncIterator, Sequence
from secrets import compare_digest, token_hex
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, Counter, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mobe_runtime.errors import MobeError
from mobe_runtime.generation import Generation, Piece
from mobe_runtime.model import Completion
from mobe_runtime.server.engine import Engine, Job
from mobe_runtime.server.protocol import Body, ChatBody, CompletionBody, Json, Refusal

_LEAST_BODY, _BODY_PER_TOKEN = 2**20, 16  # bytes
_DRAINED = 8  # times the limit
_LOCAL_NAMES = ("localhost", "127.0.0.1", "::1")


def _authorise(request: Request, key: str | None) -> None:
    headers = request.headers
    if key:
        if not compare_digest(headers.get("authorization", "").encode(), f"Bearer {key}".encode()):
            raise Refusal(401, "The API key is missing or wrong.", code="invalid_api_key")
        return
    # A web page could otherwise reach a server that has no key, through its visitor's browser.
    own = (*_LOCAL_NAMES, request.scope["server"][0])
    places = f"//{headers.get('host', 'localhost')}", headers.get("origin", "//localhost")
    try:
        is_local = all(urlsplit(place).hostname in own for place in places)
    except ValueError:
        is_local = False
    if not is_local:
        raise Refusal(403, "With no API key, the Host and any Origin must be localhost.")


async def _read(request: Request, limit: int) -> bytes:
    """One that is not far too long is read to its end, or its sender might miss the answer."""
    body, size = bytearray(), 0
    if int(request.headers.get("content-length", 0)) <= _DRAINED * limit:
        async for chunk in request.stream():
            size += len(chunk)
            if size > _DRAINED * limit:
                break
            body += chunk[: max(0, limit - len(body))]
        if size <= limit:
            return bytes(body)
    raise Refusal(413, f"The body must be at most {limit:,} bytes.")


def _started(body: Body, engine: Engine) -> list[Generation]:
    context = engine.context
    generations = [engine.model.start(p, body.options(context), context) for p in body.prompts()]
    longest = max(each.prompt_length for each in generations)
    if longest + (body.wanted_tokens or 0) > context:
        message = (
            f"The prompt's {longest:,} tokens and max_tokens exceed the context of {context:,}."
        )
        raise Refusal(400, message, "max_tokens", "context_length_exceeded")
    return generations


async def _cancel_on_hang_up(request: Request, jobs: Sequence[Job]) -> None:
    await request.receive()  # the body is read, so only the connection's end can come
    for job in jobs:
        job.cancel()


class _Answer:
    def __init__(self, body: Body, jobs: Sequence[Job], engine: Engine, model: str) -> None:
        self._body, self._jobs, self._codec = body, jobs, engine.model.codec
        self._heading = {
            "id": f"{body.prefix}-{token_hex(12)}",
            "object": body.chunk_object if body.stream else body.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    def _choice(self, index: int, pieces: Sequence[Piece], first: bool) -> Json:
        made = Completion.of(self._jobs[index].generation, pieces)
        own = self._body.choice(made.text, made.logprobs, self._codec, first)
        return {"index": index, "finish_reason": made.finish_reason} | own

    def _usage(self) -> Json:
        prompt = sum(job.generation.prompt_length for job in self._jobs)
        total = sum(len(job.generation.tokens) for job in self._jobs)
        return {"prompt_tokens": prompt, "completion_tokens": total - prompt, "total_tokens": total}

    async def whole(self) -> Json:
        choices = []
        for index, job in enumerate(self._jobs):
            choices.append(self._choice(index, [piece async for piece in job.pieces()], True))
        return self._heading | {"choices": choices, "usage": self._usage()}

    async def _chunks(self) -> AsyncIterator[Json]:
        for index, job in enumerate(self._jobs):
            first = True
            async for piece in job.pieces():
                if any(piece):
                    yield self._heading | {"choices": [self._choice(index, [piece], first)]}
                    first = False
        if self._body.stream_options.include_usage:
            yield self._heading | {"choices": [], "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        try:
            async for chunk in self._chunks():
                yield f"data: {json.dumps(chunk)}\n\n"
        except Refusal as refusal:
            yield f"data: {json.dumps(refusal.body)}\n\n"
        yield "data: [DONE]\n\n"


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, error.detail)
    return Refusal(499 if isinstance(error, ClientDisconnect) else 400, str(error))


def make_app(engine: Engine, model: str, key: str | None) -> FastAPI:
    requests = Counter("mobe_requests", "Requests.", ["status"], registry=engine.registry)
    watchers: set[Task[None]] = set()  # the event loop holds tasks only weakly

    async def authorise(request: Request) -> None:
        _authorise(request, key)

    async def refuse(_: Request, error: Exception) -> Response:
        refusal = _refusal(error)
        requests.labels(refusal.status).inc()
        return Response(json.dumps(refusal.body), refusal.status, media_type="application/json")

    async def answer(request: Request, kind: type[Body]) -> Response:
        body = kind.parse(await _read(request, max(_LEAST_BODY, _BODY_PER_TOKEN * engine.context)))
        engine.require_room(len(body.prompts()))
        jobs = engine.submit(await run_in_threadpool(_started, body, engine))
        watchers.add(watcher := create_task(_cancel_on_hang_up(request, jobs)))
        watcher.add_done_callback(watchers.discard)
        made = _Answer(body, jobs, engine, model)
        response = (
            StreamingResponse(made.events(), media_type="text/event-stream")
            if body.stream
            else JSONResponse(await made.whole())
        )
        requests.labels(200).inc()
        return response

    app, guarded = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(authorise)])
    described = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "mobe"}

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.registry), media_type=CONTENT_TYPE_LATEST)

    @guarded.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [described]}

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatBody)

    @guarded.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, CompletionBody)

    app.include_router(guarded)
    for kind in (Refusal, MobeError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, refuse)
    return app
