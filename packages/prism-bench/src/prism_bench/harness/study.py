"""From a profile to cells. Asking for a cell records it, so the report is also the plan."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from prism_bench.evaluation import prompting_of
from prism_bench.harness.cells import Cell
from prism_bench.harness.measured import Grid, Measured, metric, utility
from prism_bench.harness.methods import BASE, METHODS, SINGLE, TRAINED
from prism_bench.harness.profile import EvalSet, Profile
from prism_bench.harness.store import Store
from prism_bench.harness.tasks import Tasks, Variant
from prism_bench.harness.weightings import Weighting, shared_by, weightings_of
from prism_rewards.internal import reference_to
from prism_train.internal import Recipe, warm_start_config

_NAMING_FILES = ("method", "chat_template", "callbacks")  # settings


class Study(Tasks):
    def __init__(self, profile: Profile, store: Store, data: Path | None = None) -> None:
        super().__init__(profile, data)
        self.store = store
        self.tuning_cells: list[Cell] = []
        self.cells: list[Cell] = []
        self.tuning: dict[tuple[str, str, str], dict[float, Measured]] = {}  # by task, recipe and method
        self._runs: dict[str, Cell] = {}

    def cell(
        self, kind: str, label: str, spec: dict[str, Any], model: Cell | str | None, peers: Sequence[Cell] = ()
    ) -> Cell:
        """With the fingerprints of all that the spec and the model's name stand for."""
        inputs, settings = self.store.inputs, spec.get("config", {})
        revision = settings.get("model_revision") or spec.get("loading", {}).get("revision")
        fingerprints = {
            "code": inputs.own_code(),
            "rewards": [inputs.reward(own) for key in ("rewards", "monitors") for own in spec.get(key, {}).values()],
            "files": inputs.named_in([spec.get("measure"), spec.get("prompting"), *map(settings.get, _NAMING_FILES)]),
        }
        if isinstance(model, str):  # speed may be timed on a bare shape
            fingerprints["model"] = (
                [inputs.model_if_any(model), model] if kind == "speed" else inputs.model(model, revision)
            )
        if "data" in spec:
            source = {key: spec["data"][key] for key in ("dataset", "args", "prompt_column")}
            spec = spec | {"data": spec["data"] | {"rows": inputs.rows(source)}}
        return Cell(kind, label, spec | {"fingerprints": fingerprints}, model, tuple(peers))

    def base(self, task: str, recipe: str) -> Cell | str:
        """What every method and seed starts from."""
        own = self.recipe(task, recipe)
        model: Cell | str = own.model
        if model == "miniature":
            model = self.cell("pretrain", "pretraining", {"settings": dict(self.profile.miniature)}, None)
        if own.config.warm_start_steps:
            spec = {"data": self.training_data(task, recipe), "config": warm_start_config(own.config, "").resolved()}
            return self.cell("warm", "warm start", spec, model)
        return model

    def run(self, variant: Variant, seed: int, factor: float | None = None) -> Cell:
        factor = factor or self.rate_factor(variant)
        if (key := repr((variant, seed, factor))) not in self._runs:
            recipe = self.recipe(variant.task, variant.recipe)
            changes = {**TRAINED[variant.method], **variant.settings, "seed": seed, "warm_start_steps": 0}
            # All of a run's rates move together: a backbone that outruns the rest settles before the rewards part.
            changes["learning_rate"] = recipe.config.backbone_learning_rate * factor
            if changes["method"] == "prism" and recipe.config.prefix_learning_rate is not None:
                changes["prefix_learning_rate"] = recipe.config.prefix_learning_rate * factor
            if changes["method"] == "blend":
                changes["blend_learning_rate"] = recipe.config.blend_learning_rate * factor
            spec = {
                "data": self.training_data(variant.task, variant.recipe),
                "config": dataclasses.replace(recipe.config, **changes).resolved(),
                "rewards": _references(recipe.rewards, variant.rewards),
                "monitors": _references(recipe.monitors),
            }
            label = f"{variant.task} {variant.method} seed {seed}"
            self._runs[key] = self.cell("train", label, spec, self.base(variant.task, variant.recipe))
        return self._runs[key]

    def model(self, variant: Variant, seed: int) -> Cell | str:
        return self.base(variant.task, variant.recipe) if variant.method == BASE else self.run(variant, seed)

    def calibration(self, variant: Variant, seed: int) -> Cell:
        recipe, run = self.recipe(variant.task, variant.recipe), self.run(variant, seed)
        spec = {
            "data": self.training_data(variant.task, variant.recipe, "validation"),
            "rewards": _references(recipe.rewards),
            "loading": _loading(recipe, run),
            "max_new_tokens": recipe.config.max_completion_length,
            "max_prompt_length": recipe.config.max_prompt_length,
            "options": self.profile.calibration.model_dump(exclude_none=True) | {"seed": seed},
        }
        self.cells.append(self.cell("calibrate", f"{run.label}, calibration", spec, run))
        return self.cells[-1]

    def test(
        self,
        variant: Variant,
        seed: int,
        test: EvalSet,
        *,
        mixing: tuple[str, Mapping[Cell, float]] | None = None,
        **steering: Any,
    ) -> Cell:
        """`mixing` is "soup" or "ensemble" and each run's share, in place of the variant's own model."""
        kind, shares = mixing or (variant.method, dict[Cell, float]())
        model, peers = next(iter(shares), None) or self.model(variant, seed), list(shares)[1:]
        data = self.test_data(variant.task, variant.recipe, test)
        limits = test.model_dump(include={"limit", "max_prompt_length"})
        spec = self._evaluation(variant, model, seed, data, steering | limits)
        if shares:
            spec[kind] = list(shares.values())
        self.cells.append(self.cell("eval", f"{variant.task} {kind} seed {seed}, evaluation", spec, model, peers))
        return self.cells[-1]

    def tests(
        self,
        variant: Variant,
        sets: Sequence[str] | None = None,
        weights: Mapping[str, float] | None = None,
        seeds: Sequence[int] | None = None,
    ) -> Grid:
        """For each seed, a cell for each test set."""
        chosen = [test for name, test in self.task(variant.task).tests.items() if sets is None or name in sets]
        return {
            seed: [self.test(variant, seed, test, weights=weights) for test in chosen]
            for seed in seeds or self.seeds(variant.task)
        }

    def rate_factor(self, variant: Variant) -> float:
        """The one with the best validation score, or the first until those are in."""
        if not self.tunes(variant.task):
            task = self.task(variant.task)
            return task.rate_factors.get(variant.method, self.profile.learning_rate_factors[0] if task.tuned else 1.0)
        if (key := (variant.task, variant.recipe, variant.method)) not in self.tuning:
            self.tuning[key] = {f: self._validate(Variant(*key), f) for f in self.profile.learning_rate_factors}
            self.tuning_cells += [cell for score in self.tuning[key].values() for cell in score.cells]
        scores = self.tuning[key]
        return max(scores, key=lambda factor: -math.inf if scores[factor].missing else scores[factor].mean)

    def _validate(self, variant: Variant, factor: float) -> Measured:
        """By what the run is for: its utility if it is steered, its own reward if it has one, or the task's score."""
        task, recipe, seeds = variant.task, variant.recipe, self.profile.tuning_seeds
        data = self.training_data(task, recipe, "validation")
        limits = {"max_prompt_length": self.recipe(task, recipe).config.max_prompt_length}

        def scored(own: Variant, seed: int, weights: Weighting | None = None) -> Cell:
            run = self.run(own, seed, factor)
            spec = self._evaluation(own, run, seed, data, {"weights": weights} | limits)
            return self.cell("eval", f"{run.label}, validation", spec, run)

        if variant.method == SINGLE:
            names = self.steered_rewards(task, recipe)
            ends = [shared_by([name], names) for name in names]
            grid = {seed: [scored(self.trained_at(task, recipe, SINGLE, w), seed) for w in ends] for seed in seeds}
            return utility(self.store, grid, ends)
        if task in self.profile.steered_tasks and METHODS[variant.method].steering == "decoded":
            weightings = weightings_of(self.steered_rewards(task, recipe))
            grid = {seed: [scored(variant, seed, weights) for weights in weightings] for seed in seeds}
            return utility(self.store, grid, weightings)
        return metric(self.store, {seed: [scored(variant, seed)] for seed in seeds}, self.task(task).score)

    def _evaluation(
        self, variant: Variant, model: Cell | str, seed: int, data: dict[str, Any], options: Mapping[str, Any]
    ) -> dict[str, Any]:
        recipe, temperature = self.recipe(variant.task, variant.recipe), self.profile.eval_temperature
        sampling = {"max_new_tokens": recipe.config.max_completion_length, "temperature": temperature}
        untrained = not (isinstance(model, Cell) and model.trains)  # so it has not saved how the recipe prompts
        return {
            "prompting": prompting_of(recipe.config) if untrained else None,
            "data": data,
            "measure": self.task(variant.task).measure,
            "sampling": sampling | ({"seed": seed} if temperature else {}),
            "options": {name: value for name, value in sorted(options.items()) if value is not None},
            "loading": _loading(recipe, model),
            "max_batch_size": recipe.config.max_batch_size,
            "rewards": _references(recipe.rewards),
        }


def _references(specs: Mapping[str, Any], names: Sequence[str] | None = None) -> dict[str, Any]:
    return {name: reference_to(specs[name]) for name in names or specs}


def _loading(recipe: Recipe, model: Cell | str) -> dict[str, Any]:
    config = recipe.config
    options = {"dtype": config.dtype, "device": "cpu" if config.use_cpu else None}
    options |= {"revision": config.model_revision} if isinstance(model, str) else {}
    return options | {"trust_remote_code": config.trust_remote_code}
