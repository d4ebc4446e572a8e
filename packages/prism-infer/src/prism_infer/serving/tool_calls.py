"""Tool calls between the API's form and the model's `<tool_call>` blocks."""

import json
import uuid
from typing import Any

from prism_infer.errors import blame
from prism_infer.serving.schemas import Message

OPEN, CLOSE = "<tool_call>", "</tool_call>"


def template_message(message: Message) -> dict[str, Any]:
    """As chat templates expect it: content is one string, and a call's arguments are an object."""
    fields = message.model_dump(exclude_none=True)
    content = message.content or ""
    fields["content"] = content if isinstance(content, str) else "\n".join(part.text for part in content)
    fields["role"] = "system" if message.role == "developer" else message.role
    for call in fields.get("tool_calls", []):
        with blame("a tool call's arguments must be JSON"):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return fields


def before_calls(text: str) -> str:
    """The part of an unfinished reply that is certain to be content."""
    head = text.partition(OPEN)[0]
    held = next((size for size in range(len(OPEN) - 1, 0, -1) if head == text and text.endswith(OPEN[:size])), 0)
    return head[: len(head) - held]


def _calls_in(block: str) -> list[dict[str, Any]]:
    """Qwen writes one object per block with `arguments`; ToolRL writes one per line with `parameters`."""
    calls = []
    while block := block.strip():
        try:
            value, end = json.JSONDecoder().raw_decode(block)
        except (ValueError, RecursionError):
            return []
        match value:
            case {"name": str(name), "arguments": dict(given)} | {"name": str(name), "parameters": dict(given)}:
                function = {"name": name, "arguments": json.dumps(given)}
                calls.append({"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function})
            case _:
                return []
        block = block[end:]
    return calls


def split_calls(text: str) -> tuple[str, list[dict[str, Any]]]:
    """A finished reply's content and calls. A block that does not parse stays in the content."""
    content, *pieces = text.split(OPEN)
    calls = []
    for piece in pieces:
        block, closed, after = piece.partition(CLOSE)
        found = _calls_in(block) if closed else []
        calls += found
        content += (after if after.strip() else "") if found else OPEN + piece
    return content, calls
