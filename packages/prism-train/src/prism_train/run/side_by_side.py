"""The prompts, rewards and sampling on which several runs can fairly be compared."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from datasets import Dataset

from prism_infer import PrismError, Sampling
from prism_rewards import RewardSpec
from prism_train.run.folder import EVAL_PROMPTS
from prism_train.run.saved import SavedRun

logger = logging.getLogger("prism")

_T = TypeVar("_T")


def _agreed(values: Mapping[str, _T], what: str, flags: str) -> _T:
    """The value that all runs share. Numbers side by side must mean the same."""
    (first, value), *others = values.items()
    if differing := [source for source, other in others if other != value]:
        raise PrismError(f"{first} and {differing[0]} differ in {what}; choose for all with {flags}")
    return value


def shared_prompts(runs: Mapping[str, SavedRun]) -> Dataset:
    tables = {source: table for source, run in runs.items() if (table := run.prompts(EVAL_PROMPTS)) is not None}
    if not tables:
        raise PrismError("there are no held-out prompts; give --dataset, or train with an eval_dataset")
    _agreed({source: list(table) for source, table in tables.items()}, "their held-out prompts", "--dataset")
    return next(iter(tables.values()))


def shared_rewards(runs: Mapping[str, SavedRun], *, trusted: bool) -> dict[str, RewardSpec]:
    """Every reward that any of the runs trained on."""
    by_name: dict[str, dict[str, RewardSpec]] = {}
    for source, run in runs.items():
        for name, reference in run.rewards(trusted=trusted).items():
            by_name.setdefault(name, {})[source] = reference
    if not by_name:
        raise PrismError("no run folder names the rewards; give each as --reward name=file.py:function")
    return {name: _agreed(references, f"the reward {name!r}", "--reward") for name, references in by_name.items()}


def shared_sampling(
    runs: Mapping[str, SavedRun], temperature: float | None, max_new_tokens: int | None, seed: int
) -> Sampling:
    settings = {source: run.sampling(temperature, max_new_tokens, seed) for source, run in runs.items()}
    trained = {source: sampling for source, sampling in settings.items() if runs[source].found}
    return _agreed(trained or settings, "temperature or length", "--temperature and --max-new-tokens")


def warn_of_overlap(source: str, run: SavedRun, prompts: Sequence[Any]) -> None:
    if (trained := run.prompts()) is not None:
        known = set(map(repr, trained["prompt"]))
        if seen := sum(repr(prompt) in known for prompt in prompts):
            logger.warning("%s trained on %d of these %d prompts", source, seen, len(prompts))
