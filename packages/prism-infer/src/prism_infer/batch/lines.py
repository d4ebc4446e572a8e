"""Reading a batch's lines, and the request that each stands for."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from prism_infer.engine.request import Request, Sampling, for_row
from prism_infer.errors import PrismError, blame
from prism_infer.generation import Policy

ADDED = ("completion", "finish_reason", "completion_tokens")

_CHECKED_SAMPLING = TypeAdapter(Sampling)
_LENGTHS = ("max_new_tokens", "max_completion_tokens", "max_tokens")
_SAMPLING = (
    *("temperature", "top_p", "top_k", "seed", "stop", "stop_token_ids", "ignore_eos", "skip_special_tokens"),
    *("min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "min_tokens"),
)
_ASKING = ("tool_choice", "parallel_tool_calls", "response_format", "raw_prompts")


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
        if taken := [name for name in ADDED if name in row]:
            raise PrismError(f"line {number} of {path} has `{taken[0]}`, which the output would overwrite; rename it")
    if not rows:
        raise PrismError(f"{path} has no prompts")
    return rows


def request_for(
    policy: Policy, row: Mapping[str, Any], index: int, sampling: Sampling, steering: Mapping[str, Any]
) -> Request:
    """The line's own settings come before the given ones. Its own seed gives what that seed gives a lone prompt."""
    own = {name: value for name, value in row.items() if value is not None}
    changes = {name: own[name] for name in _SAMPLING if name in own}
    changes["max_new_tokens"] = next((own[name] for name in _LENGTHS if name in own), sampling.max_new_tokens)
    if isinstance(changes.get("stop"), str):
        changes["stop"] = [changes["stop"]]
    with blame("a sampling setting is wrong"):
        sampling = _CHECKED_SAMPLING.validate_python(dataclasses.asdict(sampling) | changes)
    given = {**steering, "tools": None, "chat_template_kwargs": None}
    options: dict[str, Any] = {name: [own.get(name, default)] for name, default in given.items()}
    options |= {name: own[name] for name in _ASKING if name in own}
    (request,) = policy.requests([row.get("prompt", row.get("messages"))], sampling, **options)
    return request if "seed" in own else dataclasses.replace(request, sampling=for_row(sampling, index))
