"""JSONL in, JSONL out."""

import dataclasses
import json
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from prism_infer.engine.request import Sampling, for_row
from prism_infer.errors import PrismError, blame
from prism_infer.generation import Policy

_ADDED = ("completion", "finish_reason", "completion_tokens")


def read_lines(path: Path) -> dict[int, dict[str, Any]]:
    """The file's objects by line number."""
    with blame(f"cannot read {path} as UTF-8"), path.open(encoding="utf-8-sig") as file:
        lines = {number: line for number, line in enumerate(file, 1) if line.strip()}
    rows = {}
    for number, line in lines.items():
        with blame(f"line {number} of {path} is not one JSON object"):
            row = rows[number] = json.loads(line)
        if not isinstance(row, dict) or ("prompt" in row) == ("messages" in row):
            raise PrismError(f"line {number} of {path} must be an object with either `prompt` or `messages`")
        if taken := [name for name in _ADDED if name in row]:
            raise PrismError(f"line {number} of {path} has `{taken[0]}`, which the output would overwrite; rename it")
    if not rows:
        raise PrismError(f"{path} has no prompts")
    return rows


def generate_file(
    policy: Policy,
    lines: Mapping[int, Mapping[str, Any]],
    output: Path | None,
    sampling: Sampling,
    steering: Mapping[str, Any],
    **engine_options: Any,
) -> None:
    """Check every line first, then write each with its completion, in order, as soon as it is ready.

    `steering` has the weights, gamma and strength of the lines that lack their own.
    """
    requests = []
    for index, (number, row) in enumerate(lines.items()):
        own: dict[str, Any] = {
            name: [given if row.get(name) is None else row[name]] for name, given in steering.items()
        }
        try:
            (request,) = policy.requests([row.get("prompt", row.get("messages"))], sampling, **own)
        except PrismError as error:
            raise PrismError(f"line {number}: {error}") from None
        requests.append(dataclasses.replace(request, sampling=for_row(sampling, index)))
    completions = policy.engine_for(requests, **engine_options).in_order(requests)
    interleaved = output is None and sys.stdout.isatty()
    shown = track(completions, "generate", total=len(requests), console=Console(stderr=True), disable=interleaved)
    with output.open("x", encoding="utf-8") if output else nullcontext(sys.stdout) as file:
        for completion, row in zip(shown, lines.values(), strict=True):
            added = zip(_ADDED, (completion.text, completion.finish_reason, len(completion.token_ids)), strict=True)
            print(json.dumps({**row, **dict(added)}), file=file, flush=True)
