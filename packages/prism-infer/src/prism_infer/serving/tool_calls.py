"""Reading the `<tool_call>` blocks that follow a reply's thought."""

import json
import re
import uuid
from typing import Any

from prism_infer.prompts.text import THOUGHT_TAG

OPEN, CLOSE = "<tool_call>", "</tool_call>"

_THOUGHT = re.compile(rf"\s*{THOUGHT_TAG}")
_SPACE = re.compile(r"\s*")

Call = dict[str, Any]


def _split_thought(text: str, opening: str) -> tuple[str, str]:
    """The thought with its tags, and the rest. One that is not closed is all of the text."""
    if started := _THOUGHT.match(opening or text):
        thought, closing, rest = text.partition(f"</{started[1]}>")
        return thought + closing, rest
    return "", text


def before_calls(text: str, opening: str = "") -> str:
    """The part of an unfinished reply that is certain to be content. `opening` is a thought's tag in the prompt."""
    thought, rest = _split_thought(text, opening)
    head = rest.partition(OPEN)[0]
    held = next((size for size in range(len(OPEN) - 1, 0, -1) if head == rest and rest.endswith(OPEN[:size])), 0)
    return thought + head[: len(head) - held]


def split_calls(text: str, opening: str = "") -> tuple[str, list[Call]]:
    """A finished reply's content and calls. A block that does not parse stays in the content."""
    content, rest = _split_thought(text, opening)
    calls: list[Call] = []
    done = search_from = 0
    while (start := rest.find(OPEN, search_from)) >= 0:
        found, search_from = _read_block(rest, start + len(OPEN))
        if found:
            between = rest[done:start]
            content += between if between.strip() or not calls else ""
            calls, done = calls + found, search_from
    return content + (rest[done:] if rest[done:].strip() or not calls else ""), calls


def _read_block(text: str, start: int) -> tuple[list[Call], int]:
    """The calls from `start` on and where their block ends, or none and `start`.

    Qwen writes one object per block with `arguments`; ToolRL writes one per line with `parameters`. The JSON decides
    where a call ends, since an argument may hold the closing tag.
    """
    calls, at = [], start
    while not text.startswith(CLOSE, at := _SPACE.match(text, at).end()):  # type: ignore[union-attr]
        try:
            value, at = json.JSONDecoder().raw_decode(text, at)
        except (ValueError, RecursionError):
            return [], start
        match value:
            case {"name": str(name), "arguments": dict(given)} | {"name": str(name), "parameters": dict(given)}:
                function = {"name": name.encode(errors="replace").decode(), "arguments": json.dumps(given)}
                calls.append({"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function})
            case _:
                return [], start
    return calls, at + len(CLOSE)
