"""Sending a job's result, whole or as server-sent events, and cancelling it when the client leaves."""

import asyncio
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from prism_infer.engine.request import Request
from prism_infer.serving.replies import Reply
from prism_infer.serving.schemas import Body
from prism_infer.serving.worker import Job, QueueFull, Worker

logger = logging.getLogger("prism")

SEND_TIMEOUT_S = 60  # a client that reads nothing for this long is dropped

_FAILED = "decoding failed; try again"
_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_object(status: int, message: str) -> dict[str, Any]:
    return {
        "error": {"message": message, "type": _KINDS.get(status, "invalid_request_error"), "param": None, "code": None}
    }


class JobResponse(Response):
    """Submits and releases the job inside one call, so that no path can leave it holding a place."""

    def __init__(self, worker: Worker, requests: Sequence[Request], body: Body, reply: Reply) -> None:
        super().__init__()
        self._worker, self._requests, self._body, self._reply = worker, requests, body, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            job = self._worker.submit(self._requests)
        except QueueFull:
            raise HTTPException(429, "the queue is full; try again shortly", {"Retry-After": "1"}) from None

        async def timely(message: Message) -> None:
            async with asyncio.timeout(SEND_TIMEOUT_S):
                await send(message)

        answer = asyncio.ensure_future(
            self._stream(job, timely) if self._body.stream else self._whole(job, scope, receive, timely)
        )
        left = asyncio.ensure_future(receive())  # the body has been read, so the next message is a disconnect
        try:
            await asyncio.wait([answer, left], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        except TimeoutError:
            logger.warning("Dropped a client that read nothing for %d s", SEND_TIMEOUT_S)
        finally:
            answer.cancel()
            left.cancel()
            self._worker.release(job)

    async def _whole(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        while not self._reply.is_complete(progress := await job.updates()):
            if job.failed:
                raise HTTPException(500, _FAILED)
        await JSONResponse(self._reply.wrap(self._reply.news(progress), usage=True))(scope, receive, send)

    async def _stream(self, job: Job, send: Send) -> None:
        async def event(data: Mapping[str, Any]) -> None:
            await send(
                {"type": "http.response.body", "body": f"data: {json.dumps(data)}\n\n".encode(), "more_body": True}
            )

        headers = [
            (b"content-type", b"text/event-stream"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while True:
            progress = await job.updates()
            for choice in self._reply.news(progress):
                await event(self._reply.wrap([choice], usage=False))
            if self._reply.is_complete(progress):
                if self._body.stream_options.include_usage:
                    await event(self._reply.wrap([], usage=True))
                break
            if job.failed:
                await event(error_object(500, _FAILED))
                break
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
