"""Starting and stopping the server."""

import dataclasses
from contextlib import suppress
from typing import Any

import uvicorn

from prism_infer.engine.checks import usable_length
from prism_infer.engine.engine import Engine
from prism_infer.errors import PrismError
from prism_infer.generation import Policy
from prism_infer.serving.app import make_app
from prism_infer.serving.limits import Limits
from prism_infer.serving.metrics import Metrics
from prism_infer.serving.worker import Worker


def serve(
    policy: Policy, name: str, host: str, port: int, api_key: str | None, limits: Limits, **engine_options: Any
) -> None:
    """Runs until SIGTERM or Ctrl-C, then lets the requests in flight finish."""
    length = min(limits.max_model_len, usable_length(policy) or limits.max_model_len)
    limits = dataclasses.replace(limits, max_model_len=length)
    entries = len(policy.offsets) * (length + len(policy.config.inserted_ids))
    engine, metrics = Engine(policy, row_entries=entries, **engine_options), Metrics()
    engine.warm_up()
    with suppress(PrismError):
        _ = policy.grammars.table  # built now, since that would hold up every stream
    worker = Worker(engine, limits.max_queue, metrics)
    print(
        f"Serving {name!r}: up to {engine.max_rows} completions at once, or {engine.longest_rows} that may take all "
        f"{length} tokens with their prompt.",
        flush=True,
    )
    worker.thread.start()
    try:
        app = make_app(worker, metrics, name, api_key, limits)
        uvicorn.run(app, host=host, port=port, access_log=False, timeout_graceful_shutdown=limits.shutdown_timeout_s)
    finally:
        worker.stop()
