"""From OpenAI's `response_format` and `tool_choice` to a grammar in llguidance's Lark."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from prism_infer.errors import PrismError, blame

MAX_SCHEMA_BYTES = 1 << 16
OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"

# Fixed spacing, or a weak model could write blanks until its tokens ran out.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_NESTED, _NAMED = ("items", "prefixItems", "anyOf", "additionalProperties"), ("properties", "$defs", "definitions")
_WIDENING = {"anyOf", "oneOf", "$ref", "minProperties"}

Function = Mapping[str, Any]


def format_grammar(response_format: Any) -> str | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return _sized(f"reply: {_json({'type': 'object'})}")
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return _sized(f"reply: {_json(schema)}")
    raise PrismError("response_format must be of type text, json_object, or json_schema with json_schema.schema")


def functions_of(tools: Sequence[Mapping[str, Any]]) -> list[Function]:
    """A tool is OpenAI's `{"type": "function", "function": {…}}`, or the function alone."""
    functions = [tool.get("function", tool) for tool in tools]
    return [entry for entry in functions if isinstance(entry, Mapping) and isinstance(entry.get("name"), str)]


def forced_functions(tools: Sequence[Mapping[str, Any]], tool_choice: Any) -> list[Function] | None:
    """Those of which one must be called, or None if the model may choose not to."""
    match tool_choice:
        case None | "auto" | "none":
            return None
        case "required":
            found = functions_of(tools)
        case {"type": "function", "function": {"name": name}}:
            found = [function for function in functions_of(tools) if function["name"] == name]
        case _:
            raise PrismError("tool_choice must be auto, none, required, or a function by its name")
    if not found:
        raise PrismError("tool_choice asks for a function that is not among the tools")
    return found


def calls_grammar(functions: Sequence[Function], spell: Callable[[str], str], *, tagged: bool, several: bool) -> str:
    """Calls in Qwen's or ToolRL's tags, or else one bare call as Llama 3 writes it.

    Args:
        spell: gives a tag as the grammar must name it, which depends on whether it is a token of its own.
    """
    rules = []
    for index, function in enumerate(functions):
        head = json.dumps(f'{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "', ensure_ascii=False)
        # Tools are seldom written for constrained decoding, so only a strict one is refused for an unknown keyword.
        schema = _json(function.get("parameters") or _NO_ARGUMENTS, lenient=not function.get("strict"), type="object")
        rules += [
            f'call_{index}: {head} ("arguments" | "parameters") "\\": " given_{index} "}}"',
            f"given_{index}: {schema}",
        ]
    calls = " | ".join(f"call_{index}" for index in range(len(functions)))
    block = f'{spell(OPEN_CALL)} "\\n" ({calls}) "\\n" {spell(CLOSE_CALL)}' if tagged else calls
    reply = 'block ("\\n" block)*' if tagged and several else "block"
    return _sized("\n".join([f"reply: {reply}", f"block: {block}", *rules]))


def _json(schema: Any, *, lenient: bool = False, **defaults: str) -> str:
    with blame("a schema must be a JSON object"):
        closed = schema if '"allOf"' in json.dumps(schema) else _closed(schema)
        return "%json " + json.dumps({**defaults, **closed, "x-guidance": _LAYOUT | {"lenient": lenient}})


def _closed(schema: Any) -> Any:
    """An object that lists its properties gets no others unless it asks for them, or a weak model invents keys forever.

    What fits the result fits the schema too. That would not hold under `allOf`, whose parts may each list some.
    """
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, Mapping):
        return schema
    closed = dict(schema) | {name: _closed(schema[name]) for name in _NESTED if name in schema}
    closed |= {name: {key: _closed(part) for key, part in schema[name].items()} for name in _NAMED if name in schema}
    listed = schema.get("properties") or {}
    whole = listed and set(schema.get("required", ())) <= set(listed) and not _WIDENING & schema.keys()
    return {"additionalProperties": False} | closed if whole else closed


def _sized(grammar: str) -> str:
    if len(grammar) > MAX_SCHEMA_BYTES:
        raise PrismError(f"a request's schemas may take {MAX_SCHEMA_BYTES} bytes, and these take {len(grammar)}")
    return grammar
