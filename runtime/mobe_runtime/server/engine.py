"""The thread that runs the model for every request, and counts its work."""

import logging
import time
from asyncio import Queue, get_running_loop
from collections.abc import AsyncIterator
from threading import Condition, Thread

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from mobe_runtime.batching import Batch
from mobe_runtime.generation import Generation, Piece
from mobe_runtime.model import Model
from mobe_runtime.server import ServerOptions
from mobe_runtime.server.protocol import Refusal

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class Job:
    """A generation, as its request's event loop sees it."""

    def __init__(self, generation: Generation) -> None:
        self.generation, self.arrived = generation, time.monotonic()
        self.is_cancelled = self.has_begun = False
        self._loop, self._pieces = get_running_loop(), Queue[Piece | Refusal]()

    def send(self, piece: Piece | Refusal) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._pieces.put_nowait, piece)

    def cancel(self) -> None:
        self.is_cancelled = True
        self.send(Refusal(499, "The client hung up."))

    async def pieces(self) -> AsyncIterator[Piece]:
        while not isinstance(piece := await self._pieces.get(), Refusal):
            yield piece
            if piece.finish_reason:
                return
        raise piece


class Engine:
    def __init__(self, model: Model, options: ServerOptions) -> None:
        self.model = model
        self.context = min(options.context, model.decoder.metadata.context_length)
        self._batch = Batch(model.decoder, options.slots, self.context)
        self._most, self._is_open = options.slots + options.queue, True
        self._jobs: dict[Generation, Job] = {}  # running or waiting, in order of arrival
        self._changed = Condition()

        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._tokens = Counter("mobe_tokens", "Tokens.", ["kind"], registry=registry)
        self._first_token = Histogram(
            "mobe_first_token_seconds",
            "From a request's arrival.",
            buckets=_SECONDS,
            registry=registry,
        )
        running = Gauge("mobe_requests_running", "Requests that hold a slot.", registry=registry)
        running.set_function(lambda: len(self._batch.running))
        waiting = Gauge("mobe_requests_waiting", "Requests in the queue.", registry=registry)
        waiting.set_function(lambda: max(0, len(self._jobs) - len(self._batch.running)))
        self._thread = Thread(target=self._work, daemon=True)
        self._thread.start()

    def require_room(self, count: int) -> None:
        if count > self._most:
            raise Refusal(400, f"A request can have at most {self._most} prompts.", "prompt")
        if len(self._jobs) + count > self._most:
            raise Refusal(429, "The queue is full. Try again soon.", code="rate_limit_exceeded")

    def submit(self, generations: list[Generation]) -> list[Job]:
        jobs = [*map(Job, generations)]
        with self._changed:
            self.require_room(len(jobs))
            self._jobs |= zip(generations, jobs, strict=True)
            self._changed.notify()
        return jobs

    def close(self) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify()
        self._thread.join()

    def _end(self, generation: Generation) -> Job:
        self._batch.remove(generation)
        with self._changed:
            return self._jobs.pop(generation)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or not self._is_open)
                jobs = [*self._jobs.values()]
            if not self._is_open:
                return
            for job in jobs:
                if job.is_cancelled:
                    self._end(job.generation)
                elif self._batch.has_room and job.generation not in self._batch.running:
                    self._batch.add(job.generation)
            try:
                for generation, piece in self._batch.step():
                    self._deliver(generation, piece)
            except Exception as error:  # the requests that wait may still succeed
                logging.getLogger("uvicorn.error").error("A step failed: %s", error)
                for generation in [*self._batch.running]:
                    self._end(generation).send(Refusal(500, "The model failed. See the log."))
                self._batch.cache.lengths[:] = 0

    def _deliver(self, generation: Generation, piece: Piece) -> None:
        job = self._end(generation) if piece.finish_reason else self._jobs[generation]
        if not job.has_begun:
            job.has_begun = True
            self._first_token.observe(time.monotonic() - job.arrived)
            self._tokens.labels("prompt").inc(generation.prompt_length)
        self._tokens.labels("generated").inc()
        job.send(piece)
