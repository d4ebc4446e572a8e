"""Answering every line of a file."""

import json
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from prism_infer.batch.lines import ADDED, request_for
from prism_infer.batch.output import continued
from prism_infer.engine.request import Sampling
from prism_infer.errors import PrismError
from prism_infer.generation import Policy


def generate_file(
    policy: Policy,
    lines: Mapping[int, Mapping[str, Any]],
    output: Path | None,
    sampling: Sampling,
    steering: Mapping[str, Any],
    weights_fingerprint: str | None,
    **engine_options: Any,
) -> None:
    """Check every line first, then write each with its completion, in order, as soon as it is ready.

    `steering` has the weights, gamma and strength of the lines that lack their own. Lines that `output` has already
    answered are skipped.
    """
    requests, rows = [], list(lines.values())
    for index, (number, row) in enumerate(lines.items()):
        try:
            requests.append(request_for(policy, row, index, sampling, steering))
        except PrismError as error:
            raise PrismError(f"line {number}: {error}") from None
    batch = {
        "model weights": f"{weights_fingerprint} {policy.model.dtype}",
        "sampling settings": repr(sampling),
        "weights, gamma or strength": repr(policy.config.coefficients(**steering)),
        "presets": repr(
            sorted({policy.config.coefficients(w) for row in rows if isinstance(w := row.get("weights"), str)})
        ),
    }
    if policy.config.raw_prompts:
        batch["raw prompts"] = "true"
    with continued(output, batch, rows) if output else nullcontext((sys.stdout, 0)) as (file, done):
        if done:
            print(f"{output} has {done} of the {len(rows)} replies already.", file=sys.stderr)
        if not (requests := requests[done:]):
            return
        completions = policy.engine_for(requests, **engine_options).in_order(requests)
        interleaved = output is None and sys.stdout.isatty()
        shown = track(completions, "generate", total=len(requests), console=Console(stderr=True), disable=interleaved)
        for completion, row in zip(shown, rows[done:], strict=True):
            added = zip(ADDED, (completion.text, completion.finish_reason, len(completion.token_ids)), strict=True)
            print(json.dumps({**row, **dict(added)}), file=file, flush=True)
