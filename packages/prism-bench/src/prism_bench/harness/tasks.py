"""A profile's tasks: their recipes, seeds and data, and the run that stands for each row."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prism_bench.harness.methods import SINGLE
from prism_bench.harness.profile import EvalSet, Profile, Task, built_in
from prism_bench.harness.weightings import Weighting, is_equal
from prism_infer import PrismError
from prism_infer.internal import normalize_weights
from prism_train.internal import Recipe, has_secret, read_recipe


@dataclass(frozen=True)
class Variant:
    """A run without its seed. `method` is in TRAINED, or BASE; it trains at the rate that tuning chose for that."""

    task: str
    recipe: str
    method: str
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    rewards: Sequence[str] | None = None


class Tasks:
    def __init__(self, profile: Profile, data: Path | None = None) -> None:
        if data and not data.is_dir():
            raise PrismError(f"the data folder {data} does not exist")
        self.profile, self._data = profile, data
        self._recipes: dict[tuple[str, str], Recipe] = {}

    def task(self, name: str) -> Task:
        if name not in self.profile.tasks:
            raise PrismError(f"unknown task {name!r}; this profile has {', '.join(self.profile.tasks)}")
        return self.profile.tasks[name]

    def recipe(self, task: str, name: str) -> Recipe:
        if (task, name) not in self._recipes:
            settings = {"output_dir": "unused", **self.task(task).settings}
            flags = [
                f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()
            ]
            recipe = self._recipes[task, name] = read_recipe(built_in("recipes", name), flags)
            if has_secret([recipe.rewards, recipe.monitors, recipe.data.dataset_args]):
                raise PrismError(
                    f"the benchmark would save the secret in {name}; have your code read it from the environment"
                )
        return self._recipes[task, name]

    def last_recipe(self, task: str) -> str:
        """The one that ablations and figures use."""
        return self.task(task).recipes[-1]

    def methods(self, task: str) -> list[str]:
        return self.task(task).methods or self.profile.methods

    def seeds(self, task: str) -> list[int]:
        return self.task(task).seeds or self.profile.seeds

    def tunes(self, task: str) -> bool:
        return self.profile.tunes and self.task(task).tuned

    def ablation_seeds(self, task: str) -> list[int]:
        return self.seeds(task)[: self.profile.ablation_seeds]

    def row(self, task: str, recipe: str, method: str, settings: Mapping[str, Any] | None = None) -> Variant:
        """A row of the task's own table, or of an ablation of it."""
        return Variant(task, recipe, method, settings or {}, self.task(task).table_rewards)

    def steered_rewards(self, task: str, recipe: str) -> list[str]:
        own = self.recipe(task, recipe)
        if len(names := [name for name in own.rewards if name not in own.config.always_on]) < 2:
            raise PrismError(f"task {task!r} has fewer than two rewards to steer by; take it out of steered_tasks")
        return names

    def trained_at(self, task: str, recipe: str, method: str, weights: Weighting) -> Variant:
        """A baseline's run at those weights. Rewards that are always on keep their share."""
        if self.is_default(task, recipe, weights):
            return Variant(task, recipe, method)
        own = self.recipe(task, recipe)
        names = list(own.rewards)
        usual = normalize_weights(own.config.reward_weights or dict.fromkeys(names, 1), names)
        fixed = {name: share for name, share in zip(names, usual, strict=True) if name not in weights}
        shares = {name: (1 - sum(fixed.values())) * weight for name, weight in weights.items() if weight} | fixed
        kind = SINGLE if max(weights.values()) == 1 else method
        return Variant(task, recipe, kind, {"reward_weights": shares}, list(shares))

    def is_default(self, task: str, recipe: str, weights: Weighting) -> bool:
        """Whether the task's own table has these weights, so that its cells serve."""
        return is_equal(weights) and self.recipe(task, recipe).config.reward_weights is None

    def data(self, dataset: str, args: Mapping[str, Any], prompt_column: str = "prompt") -> dict[str, Any]:
        """A built-in loader reads the data folder's subfolder of its name, if there is one."""
        module, _, loader = dataset.partition(":")
        if self._data and module == "prism_bench.tasks":
            folders = {"source": self._data / loader, **({"toolrl": self._data / "toolrl"} if loader == "bfcl" else {})}
            args = {**{name: str(folder.resolve()) for name, folder in folders.items() if folder.exists()}, **args}
        return {"dataset": dataset, "args": dict(args), "prompt_column": prompt_column}

    def test_data(self, task: str, recipe: str, test: EvalSet) -> dict[str, Any]:
        """Test prompts ask for the same reply style as the recipe's training prompts."""
        source = self.recipe(task, recipe).data
        style = {
            name: source.dataset_args[name] for name in ("reasoning_tag", "answer_text") if name in source.dataset_args
        }
        built = test.dataset.startswith("prism_bench.")
        return self.data(
            test.dataset, (style if built else {}) | test.args, "prompt" if built else source.prompt_column
        )

    def training_data(self, task: str, recipe: str, part: str = "train") -> dict[str, Any]:
        source = self.recipe(task, recipe).data
        data = self.data(source.dataset or "", source.dataset_args, source.prompt_column)
        validates = self.tunes(task) or task in self.profile.steered_tasks
        return data | ({"held_out": self.profile.validation_rows, "part": part} if validates else {})
