"""Conversations and tools in the forms that people write, as the one form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from prism_infer.errors import PrismError, blame

Prompt = str | Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | str | None  # OpenAI's list, or that list as JSON

Message = dict[str, Any]


def read_messages(prompt: Any) -> list[Message]:
    """Content becomes one string, a call's arguments an object, and a field that is null goes."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not (isinstance(prompt, Sequence) and prompt and all(map(_is_message, prompt))):
        raise PrismError(f"a prompt is a string or a list of messages with role and content, got {prompt!r:.80}")
    return [_read_message(message) for message in prompt]


def read_tools(tools: Any) -> list[dict[str, Any]] | None:
    if isinstance(tools, str) and tools:
        with blame("tools must be a list of objects, or that list as JSON"):
            tools = json.loads(tools)
    if tools and not (isinstance(tools, Sequence) and all(isinstance(tool, Mapping) for tool in tools)):
        raise PrismError(f"tools must be a list of objects, got {tools!r:.80}")
    return [dict(tool) for tool in tools] if tools else None


def _is_message(message: Any) -> bool:
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        return False
    return isinstance(message.get("content"), str | list) or (
        message.get("content") is None and bool(message.get("tool_calls"))
    )


def _without_nulls(fields: Mapping[str, Any]) -> Message:
    return {name: value for name, value in fields.items() if value is not None}


def _read_message(given: Mapping[str, Any]) -> Message:
    message = _without_nulls(given)
    content = message.get("content", "")
    message["content"] = content if isinstance(content, str) else "\n".join(map(_text_of, content))
    if message["role"] == "developer":
        message["role"] = "system"
    if "reasoning" in message:  # vLLM's name for what templates call reasoning_content
        message.setdefault("reasoning_content", message["reasoning"])
    if calls := message.pop("tool_calls", None):
        with blame("a tool call needs a function with a name, and arguments that are JSON"):
            message["tool_calls"] = [_read_call(call) for call in calls]
    return message


def _text_of(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise PrismError(f"a message's parts must be of type text, got {part!r:.60}")


def _read_call(call: Mapping[str, Any]) -> Message:
    function = call.get("function") or call
    arguments = function.get("arguments") or {}
    read = {"name": function["name"], "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}
    return _without_nulls({"id": call.get("id"), "type": "function", "function": read})
