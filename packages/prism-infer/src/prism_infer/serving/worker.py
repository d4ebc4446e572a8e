"""The thread that owns the engine, and the jobs through which the event loop follows it."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from prism_infer.engine.engine import Engine
from prism_infer.engine.request import Completion, Request, Sampling
from prism_infer.errors import summary
from prism_infer.serving.metrics import Metrics

logger = logging.getLogger("prism")

RETRY_S = 2  # how often an engine in trouble is tried again


class QueueFull(Exception):
    pass


@dataclass(frozen=True)
class Progress:
    """A completion after some step. Its lists only grow, so their first `tokens` entries are safe to read."""

    completion: Completion
    text: str
    tokens: int
    finish_reason: str | None


@dataclass(eq=False)
class Job:
    """Holds only the latest progress of each choice, so a slow reader costs no memory."""

    requests: Sequence[Request]
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    progress: dict[int, Progress] = field(default_factory=dict)
    ended: int = 0  # choices that no longer need the engine
    failed: bool = False
    created: float = field(default_factory=time.monotonic)

    async def updates(self) -> dict[int, Progress]:
        await self.changed.wait()
        self.changed.clear()
        return dict(self.progress)

    def wake(self) -> None:
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self.changed.set)


class Worker:
    """`submit` and `release` are called on the event loop, once each per job.

    After a failure it decodes a prompt of its own, to tell a bad request from a broken engine. `trouble` is true
    while that fails too.
    """

    def __init__(self, engine: Engine, max_queue: int, metrics: Metrics) -> None:
        self.engine, self.capacity, self._metrics = engine, engine.max_rows + max_queue, metrics
        self.trouble = False
        self._jobs: set[Job] = set()
        self._trial: Completion | None = None
        self._inbox: queue.SimpleQueue[tuple[Job, bool] | None] = queue.SimpleQueue()
        self._owners: dict[Completion, tuple[Job, int]] = {}
        self.thread = threading.Thread(target=self._run, name="engine", daemon=True)
        metrics.running.set_function(lambda: engine.running)
        metrics.waiting.set_function(lambda: max(0, len(self._owners) - engine.running))

    def submit(self, requests: Sequence[Request]) -> Job:
        """A choice holds a place until it ends, however slowly its client reads."""
        if sum(len(job.requests) - job.ended for job in self._jobs) + len(requests) > self.capacity:
            raise QueueFull
        job = Job(requests)
        self._jobs.add(job)
        self._inbox.put((job, True))
        return job

    def release(self, job: Job) -> None:
        """Give up the job's places, and cancel whatever of it is unfinished."""
        self._jobs.remove(job)
        self._inbox.put((job, False))

    def stop(self) -> None:
        self._inbox.put(None)
        self.thread.join()

    def _run(self) -> None:
        while True:
            try:
                if self.engine.busy and self._inbox.empty():
                    self._publish(self.engine.step())
                elif (message := self._inbox.get(timeout=RETRY_S if self.trouble else None)) is None:
                    return
                else:
                    self._receive(*message)
            except queue.Empty:
                self._try_engine()
            except Exception as error:
                self._start_over(error)

    def _start_over(self, error: Exception) -> None:
        """The engine could not even clear a failure away, as after losing its device."""
        unfinished = [*self._owners, *filter(None, [self._trial])]
        for completion in unfinished:
            completion.error, completion.finish_reason = error, "error"
        with suppress(Exception):
            self.engine.reset()
        self.trouble = True
        self._publish(unfinished)

    def _try_engine(self) -> None:
        if self._trial is None:
            request = Request(
                (0,), self.engine.policy.config.coefficients(), Sampling(max_new_tokens=2, ignore_eos=True)
            )
            self._trial = self.engine.add(request)

    def _receive(self, job: Job, wanted: bool) -> None:
        if wanted:
            self._owners |= {self.engine.add(request): (job, index) for index, request in enumerate(job.requests)}
            self._metrics.prompt_tokens.inc(sum(len(request.prompt_ids) for request in job.requests))
            return
        for completion in [completion for completion, (owner, _) in self._owners.items() if owner is job]:
            self.engine.cancel(completion)
            del self._owners[completion]
            self._metrics.completions.labels("cancelled").inc()

    def _publish(self, grown: Sequence[Completion]) -> None:
        for error in {completion.error for completion in grown if completion.error}:
            logger.error("Decoding failed: %s: %s", type(error).__name__, summary(error), exc_info=error)
        jobs = set()
        for completion in grown:
            if completion is self._trial:
                if completion.finish_reason:
                    self.trouble, self._trial = completion.error is not None, None
                continue
            job, index = self._owners[completion]
            if completion.error:
                job.failed = True
                if not self.trouble:
                    self._try_engine()
            else:
                self._metrics.completion_tokens.inc()
                tokens, reason = len(completion.token_ids), completion.finish_reason
                job.progress[index] = Progress(completion, completion.text, tokens, reason)
            jobs.add(job)
            if len(completion.token_ids) == 1 and not completion.error:
                self._metrics.first_token.observe(time.monotonic() - job.created)
            if completion.finish_reason:
                del self._owners[completion]
                job.ended += 1
                self._metrics.completions.labels(completion.finish_reason).inc()
                self._metrics.latency.observe(time.monotonic() - job.created)
        for job in jobs:
            job.wake()
