"""What a reward is made of, so that a run can tell when it has changed.

That is its code, the user's code that it reaches, and the plain values that these read: arguments, defaults, globals
and attributes. Comments, layout, secrets and the code of installed libraries are no part of it.
"""

import dis
import functools
import hashlib
import inspect
import re
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from prism_rewards import RewardModel, bounds_of
from prism_train.run.secrets import is_secret

_OURS = ("prism_core", "prism_rewards", "prism_infer", "prism_train")
_SCALARS = bool | int | float | None
_SETTINGS_SIZE = 64  # a larger container is data, and is not searched for secrets
_NAMESPACES = Namespace | SimpleNamespace
_CONTAINERS = list | tuple | set | frozenset | dict

# A reward may keep a cache or a log in a list or a dict, so each counts as it was when this process first saw it.
_FIRST_SEEN: dict[int, tuple[Any, Any]] = {}


def definition_of(target: Any) -> dict[str, Any]:
    """By name, each part's value or a digest of it."""
    walk = _Walk()
    walk.visit(target, is_reward=True)
    while isinstance(target, functools.partial):
        target = target.func
    named = target if inspect.isroutine(target) or inspect.isclass(target) else type(target)
    # Another Python compiles the same source to other instructions.
    code = {"code": _digest(walk.code), "Python": sysconfig.get_python_version()} if walk.code else {}
    return walk.values | {"function": named.__name__} | code


def reward_definition(reward: Any) -> dict[str, Any]:
    return definition_of(reward) | {"bounds": bounds_of(reward)}


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def _is_credential(name: Any, value: Any) -> bool:
    """It may be renewed during a run. Longer text that holds one still counts, by its digest."""
    is_prose = isinstance(value, str) and len(value.split()) > 2
    return not (is_prose or callable(value)) and is_secret(name, value)


def _is_users(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if file is None or (module or "").partition(".")[0] in _OURS:
        return module == "__main__"
    return not ("-packages" in file or file.startswith(sysconfig.get_path("stdlib")))


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    for instruction in dis.get_instructions(code):
        if isinstance(argument := instruction.argval, CodeType):
            yield from _instructions(argument)
        elif instruction.opname not in ("NOP", "EXTENDED_ARG"):
            yield instruction.opname, sorted(map(repr, argument)) if isinstance(argument, frozenset) else argument


def _assigned(function: Any, *operations: str) -> set[str]:
    code = getattr(function, "__code__", None)
    return {name for operation, name in _instructions(code) if operation in operations} if code else set()


def _copied(value: Any, depth: int = 8, few: bool = True) -> Any:
    """Containers as lists, in a fixed order and without secrets."""
    if not isinstance(value, _CONTAINERS):
        return value
    few = few and len(value) <= _SETTINGS_SIZE
    if isinstance(value, dict):
        value = [pair for pair in value.items() if not (few and _is_credential(*pair))]
    items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
    return [_copied(item, depth - 1, few) for item in items if not (few and _is_credential("", item))] if depth else []


class _Walk:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.code: list[Any] = []
        self._seen: dict[int, Any] = {}

    def visit(self, target: Any, *, is_reward: bool = False) -> None:
        if id(target) in self._seen:
            return
        self._seen[id(target)] = target
        if isinstance(target, functools.partial):
            for name, value in (*enumerate(target.args), *target.keywords.items()):
                self._note(str(name), _copied(value))
            self.visit(target.func, is_reward=is_reward)
        elif inspect.ismethod(target):
            self.visit(target.__func__)
            self.visit(target.__self__, is_reward=is_reward)
        elif isinstance(target, FunctionType):
            self._function(target)
        elif inspect.isclass(target):
            for owner in (owner for owner in target.__mro__ if _is_users(owner.__module__)):
                self._note_all({name: getattr(value, "fget", value) for name, value in vars(owner).items()})
        elif hasattr(type(target), "cache_info") or isinstance(target, staticmethod | classmethod):
            self.visit(target.__wrapped__)
        elif is_reward or isinstance(target, RewardModel | _NAMESPACES) or _is_users(type(target).__module__):
            self._instance(target)

    def _function(self, function: FunctionType) -> None:
        """Of a library's function, only what a factory closed it over."""
        code, own = function.__code__, _is_users(function.__globals__.get("__name__"))
        read = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                read[name] = cell.cell_contents
        if own:
            steps = list(_instructions(code))
            self.code.append(steps)
            used = [name for operation, name in steps if operation == "LOAD_GLOBAL" and name in function.__globals__]
            read |= {name: function.__globals__[name] for name in used}
            for name, module in list(read.items()):
                if isinstance(module, ModuleType) and _is_users(module.__name__):
                    attributes = [item for _, item in steps if isinstance(item, str) and item in vars(module)]
                    read |= {f"{name}.{item}": vars(module)[item] for item in attributes}
            for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
                if parameter.default is not parameter.empty and name not in self.values:
                    read[name] = parameter.default
        state = _assigned(function, "STORE_GLOBAL", "STORE_DEREF")
        self._note_all({name: value for name, value in read.items() if name not in state})

    def _instance(self, target: Any) -> None:
        """Of the user's objects, the attributes that their code reads; of a library's, the public ones."""
        kind = type(target)
        self.visit(kind)
        own = _is_users(kind.__module__) or isinstance(target, _NAMESPACES)
        read = {name for steps in self.code for operation, name in steps if operation in ("LOAD_ATTR", "LOAD_METHOD")}
        methods = [method for owner in kind.__mro__ for name, method in vars(owner).items() if "init__" not in name]
        state = {name for method in methods for name in _assigned(method, "STORE_ATTR")}
        names = [name for name in getattr(target, "__dict__", {}) if (name in read if own else name[0] != "_")]
        self._note_all({name: vars(target)[name] for name in names if name not in state})

    def _note_all(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if _is_credential(name, value) or (name.startswith("__") and not isinstance(value, FunctionType)):
                continue
            if isinstance(value, _CONTAINERS):
                _, value = _FIRST_SEEN.setdefault(id(value), (value, _copied(value)))
            self._note(name, value)

    def _note(self, name: str, value: Any) -> None:
        if not _is_credential(name, value) and (plain := self._plain(value)) is not ...:
            shown = plain if isinstance(plain, _SCALARS) else _digest(plain)
            while self.values.setdefault(name, shown) != shown:  # the same name in another function
                name += "'"

    def _plain(self, value: Any) -> Any:
        """A value that prints alike in every process; or `...` for an object, whose code is then visited."""
        if isinstance(value, list):
            return [self._plain(item) for item in value]
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if isinstance(value, _SCALARS | str | bytes):
            return repr(value) if value != value else value
        self.visit(value)
        return ...
