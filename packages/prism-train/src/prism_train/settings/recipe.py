"""Recipes: a YAML file of what to train and any TrainConfig settings, with flags that override it."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from datasets import Dataset
from jsonargparse import ArgumentError, ArgumentParser, get_loader
from pydantic import ValidationError

from prism_infer.errors import PrismError, blame, summary
from prism_train.data.tables import load_table
from prism_train.jobs.train import Trainer
from prism_train.settings.config import TrainConfig

_MAPPINGS = ("rewards", "monitors", "reward_weights", "dataset_args", "eval_dataset_args")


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

    def load(self) -> tuple[Dataset | None, Dataset | None]:
        train, held_out = (
            load_table(source, prompt_column=self.prompt_column, **options) if source else None
            for source, options in ((self.dataset, self.dataset_args), (self.eval_dataset, self.eval_dataset_args))
        )
        return train, held_out


@dataclass(frozen=True)
class Recipe:
    model: str
    rewards: dict[str, Any]
    monitors: dict[str, Any]
    data: Data
    config: TrainConfig

    def trainer(self) -> Trainer:
        dataset, eval_dataset = self.data.load()
        return Trainer(self.model, self.rewards, dataset, self.config, eval_dataset, self.monitors)


class _UniqueKeys(yaml.SafeLoader):
    """YAML keeps the last of two equal keys, which would silently drop a reward or a setting."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise ValueError(f"{key.value!r} is set twice (line {key.start_mark.line + 1})")
        return super().construct_mapping(node, deep)


def take(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `values` that are fields of the dataclass `kind`."""
    return {item.name: values[item.name] for item in dataclasses.fields(kind) if item.name in values}


def parse_flags(parser: ArgumentParser, flags: Sequence[str], **options: Any) -> dict[str, Any]:
    """A dotted flag such as `--rewards.length.max_words 64` changes one entry of a mapping and keeps the rest."""
    plain, dotted, words = [], [], iter(flags)
    for word in words:
        name, equals, text = word.partition("=")
        if name.startswith("--") and "." in name:
            dotted.append((name[2:].split("."), text if equals else next(words, "")))
        else:
            plain.append(word)
    try:
        values = dict(parser.parse_args(plain, **options).as_dict())
    except ArgumentError as error:
        raise PrismError(" ".join(str(error).split())[:400]) from None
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


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="prism-train",
        usage="prism-train recipe.yaml [--setting value ...]\n       prism-train distill POLICY --out DIR [...]",
        description="Train from a recipe. Any setting may be in the file, and a flag overrides it.",
        exit_on_error=False,
    )
    parser.add_argument("--model", type=str, required=True, help="A hub id or a folder.")
    parser.add_argument(
        "--rewards", type=dict[str, Any], required=True, help="By name: a built-in, file.py:function or a model id."
    )
    parser.add_argument("--monitors", type=dict[str, Any], default={}, help="As rewards, but only logged.")
    parser.add_class_arguments(Data)
    parser.add_class_arguments(TrainConfig)
    return parser


def read_recipe(path: Path | None, flags: Sequence[str] = ()) -> Recipe:
    """Paths in a recipe are relative to the working directory, as those in flags are."""
    parser, text = make_parser(), "{}"
    if path is not None:
        with blame(f"cannot read the recipe {path}"):
            text = path.read_text(encoding="utf-8-sig")
            try:
                written = yaml.load(text, _UniqueKeys)
            except yaml.YAMLError as error:
                raise ValueError(" ".join(str(error).split())) from None
            if not isinstance(written, dict):
                raise ValueError("it must hold lines of `setting: value`")
    parser.add_argument("--recipe", action="config", help="==SUPPRESS==")
    values = parse_flags(parser, [f"--recipe={text}", *flags])
    if not values["dataset"]:
        raise PrismError("the recipe needs `dataset`: a file, a folder, a hub id or a loader")
    try:
        config = TrainConfig(**take(TrainConfig, values))
    except ValidationError as error:
        raise PrismError(summary(error)) from None
    return Recipe(values["model"], values["rewards"], values["monitors"], Data(**take(Data, values)), config)
