"""Rewards named in text: a built-in name, `file.py:function`, `module:function` or a model id."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from prism_rewards.builtin.choice import choice_correctness, choice_format
from prism_rewards.builtin.tools import tool_correctness, tool_format, tool_length
from prism_rewards.convention import Reward, RewardError, bounded
from prism_rewards.model import RewardModel
from prism_rewards.verl import from_verl

RewardSpec = Reward | str | Mapping[str, Any]

BUILT_IN: dict[str, Reward] = {
    reward.__name__: reward
    for reward in (choice_correctness, choice_format, tool_correctness, tool_format, tool_length)
}


@functools.cache
def _run_file(path: Path) -> ModuleType:
    name = f"_prism_user_{abs(hash(path))}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that the file can import its neighbours
    spec.loader.exec_module(module)
    return module


def import_reference(reference: str) -> Any:
    """The object that `file.py:name` or `module:name` refers to."""
    source, _, name = reference.rpartition(":")
    try:
        module = _run_file(Path(source).resolve()) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        raise RewardError(f"cannot import {source}: {type(error).__name__}: {error}") from error
    if not callable(getattr(module, name, None)):
        raise RewardError(f"{source} has no function {name!r}")
    return getattr(module, name)


def reference_to(spec: RewardSpec) -> Any:
    """A form of `spec` that can be saved and loaded from any folder, or None if there is none."""
    if isinstance(spec, Mapping):
        use = reference_to(spec["use"])
        return use and {**spec, "use": use}
    if isinstance(spec, str):
        source, colon, name = spec.rpartition(":")
        if source.endswith(".py"):
            return f"{Path(source).resolve()}:{name}"
        return str(Path(spec).resolve()) if not colon and spec not in BUILT_IN and Path(spec).is_dir() else spec
    module, name = getattr(spec, "__module__", ""), getattr(spec, "__name__", "")
    if BUILT_IN.get(name) is spec:
        return name
    # Importing a script's own function would run the script again.
    importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is spec
    return f"{module}:{name}" if importable else None


def parse_reward_flags(flags: Sequence[str] | None) -> dict[str, str] | None:
    """Read a command's repeated `--reward name=reference`."""
    rewards = {name: reference for name, _, reference in (flag.partition("=") for flag in flags or [])}
    if not all(rewards.values()) or len(rewards) != len(flags or []):
        raise RewardError(f"write each reward once, as --reward name=file.py:function; got {flags}")
    return rewards or None


def is_model_id(reference: str) -> bool:
    named = reference in BUILT_IN or ":" in reference or reference.endswith(".py")
    return not named and ("/" in reference or Path(reference).is_dir())


def check_spec(spec: RewardSpec) -> None:
    """Refuse the mistakes that show without running or downloading anything."""
    target = spec.get("use") if isinstance(spec, Mapping) else spec
    if not isinstance(target, str) or target in BUILT_IN or is_model_id(target):
        return
    if ":" not in target:
        raise RewardError(
            f"unknown reward {target!r}; write file.py:function, a model id, or one of {', '.join(BUILT_IN)}"
        )
    source = target.rpartition(":")[0]
    if source.endswith(".py") and not Path(source).is_file():
        raise RewardError(f"cannot import {source}: there is no such file")


def load_reward(spec: RewardSpec) -> Reward:
    """Build a reward from a callable, a reference, or a mapping of `use: reference`, `bounds` and arguments.

    A function with a `solution_str` parameter is taken to be verl's. A class, or a function that could not be given
    completions, is a factory, and is called with the arguments.
    """
    check_spec(spec)
    options: dict[str, Any] = dict(spec) if isinstance(spec, Mapping) else {"use": spec}
    target, bounds = options.pop("use", None), options.pop("bounds", None)
    if isinstance(target, str):
        if is_model_id(target):
            target, options = RewardModel, {"model_id": target, **options}
        else:
            target = BUILT_IN.get(target) or import_reference(target)
    if not callable(target):
        raise RewardError(f"a reward is a function, a reference or a mapping with `use`, got {target!r}")
    parameters = inspect.signature(target).parameters
    reward: Any
    if "solution_str" in parameters:
        reward = from_verl(target, **options)
    elif unknown := options.keys() - parameters.keys():
        raise RewardError(f"{getattr(target, '__name__', 'the reward')} has an unknown option {min(unknown)!r}")
    elif inspect.isclass(target) or _is_factory(parameters):
        reward = _made_by(target, options)
    else:
        reward = functools.partial(target, **options) if options or bounds else target
    return bounded(bounds)(reward) if bounds else reward


def _is_factory(parameters: Mapping[str, inspect.Parameter]) -> bool:
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return not takes_all and not parameters.keys() & {"prompts", "completions", "completion_ids"}


def _made_by(factory: Callable[..., Any], options: Mapping[str, Any]) -> Reward:
    name = getattr(factory, "__name__", "the factory")
    try:
        inspect.signature(factory).bind(**options)
    except TypeError as error:
        raise RewardError(f"{name} takes no `completions`, so it is called to make the reward: {error}") from None
    if not callable(made := factory(**options)):
        raise RewardError(f"{name} takes no `completions`, and returns no reward function; give it that parameter")
    return from_verl(made) if "solution_str" in inspect.signature(made).parameters else made
