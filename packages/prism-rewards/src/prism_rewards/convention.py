"""What a reward is given, and what it may declare."""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

Reward = Callable[..., Any]
Completion = str | Sequence[Mapping[str, Any]]
Bounds = tuple[float, float] | Literal["sigmoid"]

_THOUGHT = re.compile(r"\s*<(think|thinking|thought|reasoning)>")
_R = TypeVar("_R", bound=Reward)


class RewardError(ValueError):
    """A reward could not be loaded, failed, or returned something unusable."""


def check_bounds(bounds: Any) -> Bounds:
    match bounds:
        case "sigmoid":
            return "sigmoid"
        case [int() | float() as low, int() | float() as high] if low < high:
            return float(low), float(high)
    raise RewardError(f"bounds must be [low, high] with low < high, or 'sigmoid', got {bounds!r}")


def bounded(bounds: Bounds) -> Callable[[_R], _R]:
    """Declare a reward's range, or "sigmoid" if it has none. GRPO-Product maps rewards to [0, 1] with it."""

    def declare(reward: _R) -> _R:
        vars(reward)["bounds"] = check_bounds(bounds)
        return reward

    return declare


def bounds_of(reward: Reward) -> Bounds | None:
    if not hasattr(reward, "bounds") and isinstance(reward, functools.partial):
        return bounds_of(reward.func)
    return getattr(reward, "bounds", None)


def content_text(message: Mapping[str, Any]) -> str:
    """A message's content, which may be a list of parts, as one string."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def completion_text(completion: Completion) -> str:
    """The reply as one string, with any thought and calls that TRL parsed out of it put back."""
    if isinstance(completion, str):
        return completion
    message = completion[-1]
    parts = [f"<think>{message['reasoning_content']}</think>"] if message.get("reasoning_content") else []
    if calls := [call.get("function", call) for call in message.get("tool_calls") or []]:
        lines = [json.dumps({"name": call.get("name"), "parameters": call.get("arguments")}) for call in calls]
        parts += ["<tool_call>", *lines, "</tool_call>"]
    return "\n".join([*parts, message["content"]] if message.get("content") else parts)


def whole_replies(completions: Sequence[Completion], columns: Mapping[str, Any]) -> list[str]:
    """Each reply's text, after any tag with which the chat template opened its thought."""
    openings = columns.get("reply_openings") or [""] * len(completions)
    return [opening + completion_text(reply) for opening, reply in zip(openings, completions, strict=True)]


def is_still_thinking(reply: str) -> bool:
    return bool(started := _THOUGHT.match(reply)) and f"</{started[1]}>" not in reply  # type: ignore[index]


def after_thought(reply: str) -> str:
    """What a reply says once it has thought; nothing, if the thought that it starts with never ends."""
    started = _THOUGHT.match(reply)
    _, closed, rest = reply.partition(f"</{started[1] if started else 'think'}>")
    return rest if closed or started else reply


def ground_truths(columns: Mapping[str, Any]) -> list[Any]:
    """The column `ground_truth`, or the same field of verl's `reward_model` column."""
    if "ground_truth" in columns:
        return list(columns["ground_truth"])
    if "reward_model" in columns:
        return [row["ground_truth"] for row in columns["reward_model"]]
    raise RewardError("the data needs a column `ground_truth` (or verl's `reward_model`)")


def between(text: str, tag: str, *, last: bool = False) -> str | None:
    """What stands between the first (or last) `<tag>` and the next `</tag>`. Linear time, unlike a lazy regex."""
    _, opened, rest = text.rpartition(f"<{tag}>") if last else text.partition(f"<{tag}>")
    inside, closed, _ = rest.partition(f"</{tag}>")
    return inside if opened and closed else None
