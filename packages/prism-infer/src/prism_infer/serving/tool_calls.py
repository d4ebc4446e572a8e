"""Reading the tool calls in a reply, after its thought, in the forms of Qwen, ToolRL and Llama 3."""

import json
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import parse_response

from prism_infer.prompts.grammar import CLOSE_CALL, OPEN_CALL, functions_of
from prism_infer.serving.thoughts import without_partial

_SPACE, _BETWEEN_BARE = re.compile(r"\s*"), re.compile(r"[\s;]*")
_PYTHON_TAG = "<|python_tag|>"
_FUNCTION_END = re.compile(rf"</function>\s*{CLOSE_CALL}")
# Qwen3.5 and Qwen3-Coder write each argument as text in a tag, and only the tool's schema says what type it has.
_TAGGED_ARGUMENTS = {
    "start_anchor": OPEN_CALL,
    "fields": {
        "tool_calls": {
            "open_pattern": r"<function=(?P<name>[^>]+)>",
            "close": "</function>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"content": "text"},
    },
}

Call = dict[str, Any]


@dataclass(frozen=True)
class CallReader:
    """With `bare`, a reply that is nothing but JSON calls of known functions counts too."""

    tools: list[dict[str, Any]]
    bare: bool

    def before_calls(self, text: str) -> str:
        """The part of an unfinished reply that is certain to be content."""
        start = text.lstrip()
        if self.bare and (start.startswith(("{", _PYTHON_TAG)) or _PYTHON_TAG.startswith(start)):
            return ""
        return text.partition(OPEN_CALL)[0] if OPEN_CALL in text else without_partial(text, OPEN_CALL)

    def split(self, text: str) -> tuple[str, list[Call]]:
        """A finished reply's content and calls. A block that does not parse stays in the content."""
        if self.bare and (calls := self._bare_calls(text.lstrip().removeprefix(_PYTHON_TAG))):
            return "", calls
        content, calls = "", []
        done = search_from = 0
        while (start := text.find(OPEN_CALL, search_from)) >= 0:
            found, search_from = self._read_block(text, start + len(OPEN_CALL))
            if found:
                between = text[done:start]
                content += between if between.strip() or not calls else ""
                calls, done = calls + found, search_from
        return content + (text[done:] if text[done:].strip() or not calls else ""), calls

    def _bare_calls(self, text: str) -> list[Call]:
        calls, end = _json_calls(text, 0, _BETWEEN_BARE)
        names = {function["name"] for function in functions_of(self.tools)}
        return calls if end == len(text) and all(call["function"]["name"] in names for call in calls) else []

    def _read_block(self, text: str, start: int) -> tuple[list[Call], int]:
        """The calls from `start` on and where their block ends, or none and `start`."""
        calls, end = _json_calls(text, start, _SPACE)
        if calls and text.startswith(CLOSE_CALL, end):
            return calls, end + len(CLOSE_CALL)
        if text.startswith("<function=", end) and not calls and (closing := _FUNCTION_END.search(text, end)):
            with suppress(Exception):  # transformers' parser raises whatever it meets in a broken call
                parsed = parse_response(text[end : closing.end()], _TAGGED_ARGUMENTS, prefix="", tools=self.tools)
                return [_call(**call["function"]) for call in parsed["tool_calls"]], closing.end()
        return [], start


def _json_calls(text: str, at: int, gap: re.Pattern[str]) -> tuple[list[Call], int]:
    """Calls one after another, and where they end. The JSON decides that, since an argument may hold a closing tag.

    Qwen writes `arguments`, and ToolRL and Llama `parameters`.
    """
    calls: list[Call] = []
    while True:
        at = gap.match(text, at).end()  # type: ignore[union-attr]
        try:
            value, end = json.JSONDecoder().raw_decode(text, at)
        except (ValueError, RecursionError):
            return calls, at
        match value:
            case {"name": str(name), "arguments": dict(given)} | {"name": str(name), "parameters": dict(given)}:
                calls.append(_call(name, given))
                at = end
            case _:
                return calls, at


def _call(name: str, arguments: dict[str, Any]) -> Call:
    function = {"name": name.encode(errors="replace").decode(), "arguments": json.dumps(arguments)}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
