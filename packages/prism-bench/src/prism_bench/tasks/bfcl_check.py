"""BFCL's judgement of parsed calls, as its Python checker gives it.

An answer key has an entry per expected call: its `name`, the `allowed` values of each parameter ("" means that it may
be left out), and its `schema`. Without a schema, values are compared but types are not.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from prism_rewards.internal import Call

Key = Sequence[Mapping[str, Any]]

_TYPES = {
    **dict.fromkeys(("string", "String", "char", "any"), str),
    **dict.fromkeys(("integer", "long", "short", "byte"), int),
    **dict.fromkeys(("float", "double"), float),
    **dict.fromkeys(("boolean", "Boolean"), bool),
    **dict.fromkeys(("array", "tuple", "Array", "ArrayList"), list),
    **dict.fromkeys(("dict", "HashMap"), dict),
}
_IGNORED = str.maketrans("'", '"', " ,./-_*^")


def exactly(calls: Sequence[Call]) -> Key:
    """The key for gold calls that come without alternatives or schemas."""
    return [
        {"name": call.name, "allowed": {name: [value] for name, value in call.parameters.items()}, "schema": None}
        for call in calls
    ]


def _plain(value: Any) -> Any:
    return value.translate(_IGNORED).lower() if isinstance(value, str) else value


def _answer_type(allowed: Sequence[Any]) -> type | None:
    return next((type(value) for value in allowed if value != ""), None)


def _dict_fits(value: Any, allowed: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(allowed, dict)):
        return False
    choices = {name: options if isinstance(options, list | str) else [options] for name, options in allowed.items()}
    return all(name in value or "" in options for name, options in choices.items()) and all(
        _plain(item) in map(_plain, choices.get(name, [])) for name, item in value.items()
    )


def _list_fits(value: list[Any], allowed: Sequence[Any], item_type: type | None) -> bool:
    if item_type and not any(
        not isinstance(option, list) or all(type(item) in (item_type, _answer_type(option)) for item in value)
        for option in allowed
    ):
        return False
    options = [option for option in allowed if isinstance(option, list | str) and len(option) == len(value)]
    if item_type is dict:
        return any(all(map(_dict_fits, value, option)) for option in options)
    return any([*map(_plain, value)] == [*map(_plain, option)] for option in options)


def _value_fits(value: Any, allowed: Sequence[Any], schema: Mapping[str, Any] | None) -> bool:
    if schema is None:
        return _plain(value) in map(_plain, allowed)
    declared, answered = _TYPES.get(schema["type"], str), _answer_type(allowed)
    kind = float if declared is float and type(value) is int else type(value)
    if kind not in (declared, answered):
        return False
    if answered not in (declared, None):  # the answer names a variable, and must be given to the letter
        return value in allowed
    if declared is list:
        return _list_fits(value, allowed, _TYPES.get(schema.get("items", {}).get("type")))
    if declared is dict:
        return any(_dict_fits(value, option) for option in allowed)
    return _plain(value) in map(_plain, allowed)


def _call_fits(call: Call, expected: Mapping[str, Any]) -> bool:
    allowed, schema = expected["allowed"], expected["schema"]
    properties = schema["properties"] if schema else dict.fromkeys(allowed)
    needed = {name for name, values in allowed.items() if "" not in values} | set(schema["required"] if schema else ())
    return (
        call.name == expected["name"]
        and needed <= call.parameters.keys() <= allowed.keys() & properties.keys()
        and all(_value_fits(value, allowed[name], properties[name]) for name, value in call.parameters.items())
    )


def accepts(calls: Sequence[Call], key: Key) -> bool:
    """Whether the calls are the expected ones, in any order. Each expected call takes the first that fits it."""
    if len(calls) != len(key):
        return False
    unused = list(calls)
    for expected in key:
        index = next((i for i, call in enumerate(unused) if _call_fits(call, expected)), None)
        if index is None:
            return False
        del unused[index]
    return True
