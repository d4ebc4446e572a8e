"""From a profile to cells. Asking for a number records the cells behind it, so the report is also the plan."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from prism_bench.harness.cells import Cell
from prism_bench.harness.profile import METHODS, EvalSet, Profile, Task, built_in
from prism_bench.harness.store import Store
from prism_bench.miniature import tasks as miniatures
from prism_infer import PrismError
from prism_rewards.internal import reference_to
from prism_train.internal import Estimate, Recipe, has_secret, read_recipe, warm_start_config


@dataclass(frozen=True)
class Variant:
    """A row of a table. It trains at the rate that tuning chose for its `method`."""

    task: str
    recipe: str
    method: str
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    rewards: Sequence[str] | None = None


@dataclass(frozen=True)
class Measured:
    """A number in the report, and the cells that it comes from. `value` is "failed" or "not run" if there is none."""

    value: Estimate | str
    cells: Sequence[Cell] = ()

    def __str__(self) -> str:
        return str(self.value)


@functools.cache
def _fingerprint(reference: str) -> str | None:
    """Of a local file or folder, or the file in `file.py:function`, so that editing it invalidates its cells."""
    path = Path(reference.rpartition(":")[0] if ".py:" in reference else reference)
    if not path.exists():
        return None
    digest = hashlib.sha256()
    for file in filter(Path.is_file, sorted(path.rglob("*")) if path.is_dir() else [path]):
        with file.open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()[:16]


class Study:
    def __init__(self, profile: Profile, store: Store, data: Path | None = None) -> None:
        if data and not data.is_dir():
            raise PrismError(f"the data folder {data} does not exist")
        self.profile, self.store, self._data = profile, store, data
        self.tuning_cells: list[Cell] = []
        self.cells: list[Cell] = []
        self._recipes: dict[tuple[str, str], Recipe] = {}
        self._factors: dict[tuple[str, str, str], float] = {}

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

    def row(self, task: str, recipe: str, method: str, settings: Mapping[str, Any] | None = None) -> Variant:
        """A row of the task's own table, or of an ablation of it."""
        return Variant(task, recipe, method, settings or {}, self.task(task).table_rewards)

    def seeds(self, variant: Variant) -> list[int]:
        return self.task(variant.task).seeds or self.profile.seeds

    def data(self, dataset: str, args: Mapping[str, Any], prompt_column: str = "prompt") -> dict[str, Any]:
        """A built-in loader reads the data folder's subfolder of its name, if there is one."""
        module, _, loader = dataset.partition(":")
        if self._data and module == "prism_bench.tasks":
            folders = {"source": self._data / loader, **({"toolrl": self._data / "toolrl"} if loader == "bfcl" else {})}
            args = {**{name: str(folder.resolve()) for name, folder in folders.items() if folder.exists()}, **args}
        sources = [args.get("source", dataset), *([args["toolrl"]] if "toolrl" in args else [])]
        files = [_fingerprint(source) for source in sources]
        return {"dataset": dataset, "args": dict(args), "prompt_column": prompt_column, "files": files}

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

    def training_data(self, recipe: Recipe, part: str = "train") -> dict[str, Any]:
        data = self.data(recipe.data.dataset or "", recipe.data.dataset_args, recipe.data.prompt_column)
        tunes = len(self.profile.learning_rate_factors) > 1
        return data | ({"held_out": self.profile.validation_rows, "part": part} if tunes else {})

    def base(self, recipe: Recipe) -> Cell | str:
        """What every method and seed starts from."""
        model: Cell | str = recipe.model
        if model == "miniature":
            settings = {"settings": dict(self.profile.miniature), "files": _fingerprint(miniatures.__file__)}
            model = Cell("pretrain", "pretraining", settings)
        if recipe.config.warm_start_steps:
            spec = {"data": self.training_data(recipe), "config": warm_start_config(recipe.config, "").resolved()}
            return Cell("warm", "warm start", spec, model)
        return model

    def _rewards(self, recipe: Recipe, names: Sequence[str] | None = None) -> dict[str, Any]:
        rewards = {name: reference_to(recipe.rewards[name]) for name in names or recipe.rewards}
        uses = [spec["use"] if isinstance(spec, dict) else spec for spec in rewards.values()]
        return {"rewards": rewards, "reward_files": [_fingerprint(use) for use in uses if ".py:" in use]}

    def model(self, variant: Variant, seed: int, factor: float | None = None) -> Cell | str:
        recipe = self.recipe(variant.task, variant.recipe)
        if variant.method == "base":
            return self.base(recipe)
        factor = factor or self.tuned_factor(variant)
        changes = {
            **METHODS[variant.method][1],
            **variant.settings,
            "learning_rate": recipe.config.backbone_learning_rate * factor,
            "seed": seed,
            "warm_start_steps": 0,
        }
        # A backbone that outruns the offsets settles before the branches part.
        if changes["method"] == "prism" and recipe.config.prefix_learning_rate is not None:
            changes["prefix_learning_rate"] = recipe.config.prefix_learning_rate * factor
        spec = {
            "data": self.training_data(recipe),
            "config": dataclasses.replace(recipe.config, **changes).resolved(),
            "monitors": recipe.monitors,
            **self._rewards(recipe, variant.rewards),
        }
        return Cell("train", f"{variant.task} {variant.method} seed {seed}", spec, self.base(recipe))

    def _evaluation(self, variant: Variant, model: Cell | str, seed: int, data: dict[str, Any], **options: Any) -> Cell:
        recipe, temperature = self.recipe(variant.task, variant.recipe), self.profile.eval_temperature
        sampling = {"max_new_tokens": recipe.config.max_completion_length, "temperature": temperature}
        measure = self.task(variant.task).measure
        spec = {
            "data": data,
            "measure": measure,
            "measure_file": _fingerprint(measure),
            "sampling": sampling | ({"seed": seed} if temperature else {}),
            "options": options,
            "dtype": recipe.config.dtype,
            "use_cpu": recipe.config.use_cpu,
            **self._rewards(recipe),
        }
        return Cell("eval", f"{variant.task} {variant.method} seed {seed}, evaluation", spec, model)

    def tuned_factor(self, variant: Variant) -> float:
        """The factor with the best validation score over all seeds; the first until those are in.

        One seed would favour a rate so high that other seeds collapse.
        """
        factors = self.profile.learning_rate_factors
        if len(factors) == 1:
            return factors[0]
        key = variant.task, variant.recipe, variant.method
        if key in self._factors:
            return self._factors[key]
        plain, score = Variant(*key), self.task(variant.task).score
        data = self.training_data(self.recipe(variant.task, variant.recipe), "validation")

        def mean_score(factor: float) -> float:
            cells = [self._evaluation(plain, self.model(plain, seed, factor), seed, data) for seed in self.seeds(plain)]
            self.tuning_cells += cells
            results = map(self.store.result, cells)
            return fmean(result["metrics"][score][0] if result else -math.inf for result in results)

        self._factors[key] = max(factors, key=mean_score)
        return self._factors[key]

    def tests(
        self, variant: Variant, sets: Sequence[str] | None = None, weights: Mapping[str, float] | None = None
    ) -> list[list[Cell]]:
        """Evaluation cells, by seed and then by test set."""
        chosen = [test for name, test in self.task(variant.task).tests.items() if sets is None or name in sets]
        grid = []
        for seed in self.seeds(variant):
            model = self.model(variant, seed)
            grid.append(
                [
                    self._evaluation(
                        variant,
                        model,
                        seed,
                        self.test_data(variant.task, variant.recipe, test),
                        weights=weights,
                        limit=test.limit,
                        max_prompt_length=test.max_prompt_length,
                    )
                    for test in chosen
                ]
            )
        return list({row[0].name: row for row in grid}.values())  # a greedy base model is the same for every seed

    def over_seeds(self, grid: Sequence[Sequence[Cell]], value: Callable[[list[dict[str, Any]]], float]) -> Measured:
        """The mean and interval of `value`, a function of one seed's results."""
        cells = [cell for row in grid for cell in row]
        self.cells += cells
        results = [[result for cell in row if (result := self.store.result(cell))] for row in grid]
        if sum(map(len, results)) < len(cells):
            return Measured("failed" if any(map(self.store.failure, cells)) else "not run", cells)
        try:
            return Measured(Estimate.of([value(row) for row in results], "seeds"), cells)
        except KeyError:  # a metric that no row had
            return Measured("no value", cells)

    def metric(self, grid: Sequence[Sequence[Cell]], name: str, signs: Sequence[float] | None = None) -> Measured:
        """The mean over each seed's cells, or their sum with `signs`. A single seed's interval is over its rows."""
        factors = signs or [1 / len(grid[0])] * len(grid[0])
        figure = self.over_seeds(
            grid, lambda row: sum(f * r["metrics"][name][0] for f, r in zip(factors, row, strict=True))
        )
        if len(grid) > 1 or isinstance(figure.value, str):
            return figure
        results = [self.store.result(cell) or {} for cell in grid[0]]
        error = math.hypot(*(f * (r["metrics"][name][1] or 0) for f, r in zip(factors, results, strict=True)))
        return Measured(Estimate.of_rows(figure.value.mean, error, sum(r["n"] for r in results)), figure.cells)
