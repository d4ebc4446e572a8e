"""Recipes: a YAML file of what to train and any TrainConfig settings, with flags that override it."""

import re
from argparse import SUPPRESS
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader
from pydantic import ValidationError

from prism_infer import PrismError
from prism_infer.internal import Parser, blame, summary, take, underscored
from prism_rewards import RewardError
from prism_rewards.internal import check_spec
from prism_train.settings.config import TrainConfig
from prism_train.settings.problems import refuse, unknown_names, wrong_values

_MAPPINGS = ("rewards", "monitors", "reward_weights", "dataset_args", "eval_dataset_args", "chat_template_kwargs")


@dataclass(frozen=True, kw_only=True)
class Data:
    """Where the prompts are.

    Args:
        dataset: A JSONL, JSON, CSV or parquet file, a folder of them, a hub id, or a loader as module:function.
        dataset_args: For the loader or for datasets.load_dataset, such as split or name.
        eval_dataset: Held-out prompts, in any of the same forms.
        eval_dataset_args: As dataset_args.
        prompt_column: The column that holds a string or a list of messages.
    """

    dataset: str | None = None
    dataset_args: dict[str, Any] = field(default_factory=dict)
    eval_dataset: str | None = None
    eval_dataset_args: dict[str, Any] = field(default_factory=dict)
    prompt_column: str = "prompt"


@dataclass(frozen=True)
class Recipe:
    model: str
    rewards: dict[str, Any]
    monitors: dict[str, Any]
    data: Data
    config: TrainConfig


class _UniqueKeys(yaml.SafeLoader):
    """YAML keeps the last of two equal keys, which would silently drop a reward or a setting."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise ValueError(f"{key.value!r} is set twice (line {key.start_mark.line + 1})")
        return super().construct_mapping(node, deep)


def parse_flags(parser: Parser, flags: Sequence[str], *, defaults: bool = True) -> dict[str, Any]:
    """A dotted flag such as `--rewards.length.max_words 64` changes one entry of a mapping and keeps the rest."""
    plain, dotted, words = [], [], iter(flags)
    for word in words:
        name, equals, text = underscored(word).partition("=")
        if name.startswith("--") and "." in name:
            dotted.append((name[2:].split("."), text if equals else next(words, "")))
        else:
            plain.append(word)
    values = parser.read(plain, defaults=defaults)
    for (*parents, last), text in dotted:
        if parents[0] not in _MAPPINGS:
            raise PrismError(f"--{parents[0]} has no entries to set; those that do: {', '.join(_MAPPINGS)}")
        target = values
        for key in parents:
            entry = target.get(key) or {}
            target[key] = dict(entry) if isinstance(entry, dict) else {"use": entry}
            target = target[key]
        with blame(f"cannot read the value {text!r}"):
            target[last] = get_loader("yaml")(text)
    return values


def _make_parser() -> Parser:
    parser = Parser(
        prog="prism-train",
        usage="prism-train recipe.yaml [--setting value ...]\n       prism-train {eval,tune,distill} RUN [--help]",
        description="Train from a recipe. Any setting may be in the file, and a flag overrides it.",
        print_config=None,
    )
    parser.add_argument("--model", type=str, required=True, help="A hub id or a folder.")
    parser.add_argument(
        "--rewards", type=dict[str, Any], required=True, help="By name: a built-in, file.py:function or a model id."
    )
    parser.add_argument("--monitors", type=dict[str, Any], default={}, help="As rewards, but only logged.")
    parser.add_class_arguments(Data)
    parser.add_class_arguments(TrainConfig)
    return parser


def _checked_text(path: Path) -> str:
    with blame(f"cannot read the recipe {path}"):
        text = path.read_text(encoding="utf-8-sig")
        try:
            written = yaml.load(text, _UniqueKeys)
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from None
        if not isinstance(written, dict):
            raise ValueError("it must hold lines of `setting: value`")
    return text


def recipe_rewards(path: Path) -> dict[str, Any]:
    """A recipe's rewards alone. It need not be complete, since flags may have given the rest."""
    rewards = get_loader("yaml")(_checked_text(path)).get("rewards")
    if not isinstance(rewards, dict):
        raise PrismError(f"the recipe {path} has no `rewards`")
    return rewards


def _problems(written: Mapping[str, Any], flags: Sequence[str], check_dataset: Callable[[str], None]) -> Iterator[str]:
    """Those that show without loading anything. A mapping that a dotted flag changes is left to the parser."""
    texts = {}
    for word, following in zip(flags, [*flags[1:], ""], strict=False):
        name, equals, text = underscored(word).partition("=")
        if re.fullmatch(r"--\w\S*", name):
            texts[name[2:]] = text if equals else following
    flagged = {name.partition(".")[0] for name in texts}
    known = ["model", "rewards", "monitors", *(item.name for kind in (Data, TrainConfig) for item in fields(kind))]
    yield from unknown_names({**written, **dict.fromkeys(sorted(flagged))}, known)
    needed = ("model", "rewards", "dataset", "output_dir")
    yield from (f"the recipe needs `{name}`" for name in needed if not written.get(name) and name not in flagged)
    standing = {name: value for name, value in written.items() if name not in flagged}
    for kind in (Data, TrainConfig):
        yield from wrong_values(standing, texts, kind)
    checks = [(check_dataset, standing.get(name)) for name in ("dataset", "eval_dataset")]
    for group in (standing.get("rewards"), standing.get("monitors")):
        checks += [(check_spec, spec) for spec in group.values()] if isinstance(group, dict) else []
    for check, value in checks:
        try:
            if isinstance(value, str) or (value and check is check_spec):
                check(value)
        except (PrismError, RewardError) as error:
            yield str(error)


def read_recipe(
    path: Path | None, flags: Sequence[str] = (), check_dataset: Callable[[str], None] = lambda _: None
) -> Recipe:
    """Paths in a recipe are relative to the working directory, as those in flags are."""
    parser, text = _make_parser(), "{}" if path is None else _checked_text(path)
    if not {"--help", "-h"} & set(flags):
        refuse(list(_problems(get_loader("yaml")(text), flags, check_dataset)))
    parser.add_argument("--recipe", action="config", help=SUPPRESS)
    values = parse_flags(parser, [f"--recipe={text}", *flags])
    if not values["dataset"]:
        raise PrismError("the recipe needs `dataset`: a file, a folder, a hub id or a loader")
    try:
        config = TrainConfig(**take(TrainConfig, values))
    except ValidationError as error:
        raise PrismError(summary(error)) from None
    return Recipe(values["model"], values["rewards"], values["monitors"], Data(**take(Data, values)), config)
