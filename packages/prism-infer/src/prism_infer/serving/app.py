"""The routes."""

import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import FileResponse, JSONResponse, Response
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from prism_infer.errors import PrismError, summary
from prism_infer.serving.limits import Limits
from prism_infer.serving.metrics import Metrics
from prism_infer.serving.models import Models
from prism_infer.serving.replies import Reply
from prism_infer.serving.responses import JobResponse, error_object
from prism_infer.serving.schemas import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from prism_infer.serving.translate import to_requests, to_text, to_tokens
from prism_infer.serving.worker import Worker

STATIC = Path(__file__).with_name("static")

_Body = TypeVar("_Body", bound=BaseModel)
_T = TypeVar("_T")


async def _read_body(request: Request, limit: int) -> bytes:
    # A page on another site can post text or a form to this machine without asking, but not JSON.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(400, "send the body as JSON, with the header Content-Type: application/json")
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise HTTPException(413, f"the request body is over the limit of {limit} bytes")
    except ClientDisconnect:
        raise HTTPException(400, "the request body ended early") from None
    return bytes(body).removeprefix(b"\xef\xbb\xbf")


def _api(worker: Worker, name: str, api_key: str | None, limits: Limits) -> APIRouter:
    policy = worker.engine.policy
    models = Models(policy, name, limits.max_model_len)

    async def authorize(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if api_key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), api_key.encode())
        ):
            raise HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})

    async def read(request: Request, kind: type[_Body], work: Callable[[_Body], _T]) -> _T:
        """What `work` makes of the body, off the event loop."""
        try:
            return await run_in_threadpool(
                work, kind.model_validate_json(await _read_body(request, limits.max_body_bytes))
            )
        except (ValidationError, PrismError) as error:
            raise HTTPException(400, summary(error)) from None

    def complete(body: ChatBody | CompletionBody) -> Response:
        requests = to_requests(worker.engine, body, models.weights_of(body), limits.max_model_len)
        if len(requests) > worker.capacity:
            raise HTTPException(400, f"this server holds at most {worker.capacity} completions; ask for fewer")
        return JobResponse(worker, requests, body, Reply(models.used(body), body, requests, policy))

    api = APIRouter(dependencies=[Depends(authorize)])

    @api.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await read(request, ChatBody, complete)

    @api.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await read(request, CompletionBody, complete)

    @api.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": models.listed()}

    @api.get("/v1/models/{model:path}")
    async def describe(model: str) -> dict[str, Any]:
        return models.described(model)

    @api.post("/tokenize")
    async def tokenize(request: Request) -> dict[str, Any]:
        tokens = await read(request, TokenizeBody, partial(to_tokens, policy))
        return {"count": len(tokens), "max_model_len": limits.max_model_len, "tokens": tokens}

    @api.post("/detokenize")
    async def detokenize(request: Request) -> dict[str, str]:
        return {"prompt": await read(request, DetokenizeBody, partial(to_text, policy))}

    return api


def make_app(worker: Worker, metrics: Metrics, name: str, api_key: str | None, limits: Limits) -> FastAPI:
    app = FastAPI(openapi_url=None)  # the generated pages would load scripts from elsewhere
    app.include_router(_api(worker, name, api_key, limits))
    app.mount("/static", StaticFiles(directory=STATIC))

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        metrics.errors.labels(error.status_code).inc()
        return JSONResponse(error_object(error.status_code, error.detail), error.status_code, error.headers)

    @app.get("/health")
    async def health() -> dict[str, str]:
        if not worker.thread.is_alive():
            raise HTTPException(503, "the engine has stopped")
        if worker.trouble:
            raise HTTPException(503, "the engine cannot decode; the server's log has the cause")
        return {"status": "ok"}

    @app.get("/metrics")
    async def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def playground() -> Response:
        policy = "default-src 'self'; img-src data:; frame-ancestors 'none'"
        return FileResponse(STATIC / "index.html", headers={"Content-Security-Policy": policy})

    return app
