"""A profile says what the benchmark runs. The built-in ones are the YAML files in `profiles/`."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from prism_bench.harness.methods import METHODS, TRAINED, USUAL
from prism_infer import PrismError
from prism_infer.internal import blame

PACKAGE = Path(__file__).parent.parent


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class EvalSet(_Strict):
    """`limit` takes a seeded sample of the rows whose prompts fit `max_prompt_length`."""

    dataset: str
    args: dict[str, Any] = {}
    limit: int | None = Field(None, ge=1)
    max_prompt_length: int | None = None


class Task(_Strict):
    """Args:
    recipes: one per backbone; a built-in recipe's name, or a path.
    settings: override the recipes'.
    measure: `module:function` from a row, a reply and its rewards to metrics. By default, the mean reward as "Avg".
    score: the metric that tuning maximises.
    overall: the metrics that are averaged over the test sets. By default `score`.
    table_rewards: those that the task's table and its ablations train on. By default all of the recipe's.
    reward_metrics: the metric that stands for a reward in Figures 3 and 5. By default the reward itself.
    methods, seeds: in place of the profile's.
    steering_seeds: how many of the seeds the steering tables use, which cost more runs. By default all.
    tuned: false for a task that keeps its recipe's rates.
    rate_factors: where the profile does not tune, what an earlier tuning chose for each kind of run.
    """

    title: str
    table: str | None = None
    recipes: list[str] = Field(min_length=1)
    settings: dict[str, Any] = {}
    tests: dict[str, EvalSet] = Field(min_length=1)
    measure: str = "prism_bench.evaluation:mean_reward"
    score: str = "Avg"
    overall: list[str] = []
    table_rewards: list[str] | None = None
    reward_metrics: dict[str, str] = {}
    methods: list[str] | None = None
    seeds: list[int] | None = None
    steering_seeds: int | None = Field(None, ge=1)
    tuned: bool = True
    rate_factors: dict[str, PositiveFloat] = {}

    def metric_of(self, reward: str) -> str:
        return self.reward_metrics.get(reward, f"rewards/{reward}")


class Calibration(_Strict):
    """Arguments of `prism_train.calibrate`, which has the defaults."""

    budget: int | None = Field(default=None, ge=1)
    max_strength: float | None = Field(default=None, ge=1)


class Profile(_Strict):
    """Args:
    ablation_seeds: how many of the seeds the ablations and Figures 3 to 5 use. By default all.
    learning_rate_factors: every method tries the recipe's rates times each, on validation rows and `tuning_seeds`.
    validation_rows: held out of the training rows, up to a quarter of them, where a task is tuned or steered.
    steered_tasks: those on which rows are compared over many weightings.
    workers: cells computed at once, which share the cores. With several GPUs, each also evaluates a cell.
    launcher: what starts a training cell, such as torchrun and its flags, in place of one Python process.
    miniature: how to pretrain the model that a recipe calls `miniature`.
    speed: arguments of the decoding benchmark.
    """

    about: str
    tasks: dict[str, Task]
    tables: list[str]
    methods: list[str] = list(USUAL)
    seeds: list[int] = Field([0, 1, 2], min_length=1)
    ablation_seeds: int | None = Field(None, ge=1)
    learning_rate_factors: list[PositiveFloat] = Field([1.0], min_length=1)
    tuning_seeds: list[int] = Field([1000], min_length=1)
    validation_rows: int = Field(200, ge=1)
    eval_temperature: float = 0.0
    steered_tasks: list[str] = []
    calibration: Calibration = Calibration()
    workers: int = Field(1, ge=1)
    launcher: list[str] = []
    miniature: dict[str, int] = {}
    speed: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        tasks = self.tasks.values()
        _check_known("method", [*self.methods, *(name for task in tasks for name in task.methods or [])], METHODS)
        _check_known("kind of run", [name for task in tasks for name in task.rate_factors], TRAINED)
        _check_known("steered task", self.steered_tasks, self.tasks)
        reported = {*self.seeds, *(seed for task in tasks for seed in task.seeds or [])}
        if self.tunes and (both := reported & set(self.tuning_seeds)):
            raise PrismError(f"seed {min(both)} is for tuning, so it would flatter the results; choose another")
        return self

    @property
    def tunes(self) -> bool:
        return len(set(self.learning_rate_factors)) > 1


def _check_known(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise PrismError(f"unknown {kind} {unknown[0]!r}; choose from {', '.join(known)}")


def built_in(kind: str, name: str) -> Path:
    """The file of a built-in recipe or profile, or `name` itself if that is a file."""
    for path in (PACKAGE / kind / f"{name}.yaml", Path(name)):
        if path.is_file():
            return path
    known = ", ".join(sorted(path.stem for path in (PACKAGE / kind).glob("*.yaml")))
    raise PrismError(f"{name!r} is neither a file nor one of the {kind}: {known}")


def load_profile(name: str) -> Profile:
    """A file with `extends: quick` starts from that profile, and its tasks are added to those there."""
    path = built_in("profiles", name)
    with blame(f"cannot read the profile {path}"):
        fields = yaml.safe_load(path.read_bytes())
        if "extends" in fields:
            parent = load_profile(fields.pop("extends")).model_dump()
            added = fields.get("tasks", {})
            tables = [
                *parent["tables"],
                *(task.get("table", key) for key, task in added.items() if key not in parent["tasks"]),
            ]
            fields = parent | {"tables": tables} | fields | {"tasks": parent["tasks"] | added}
        return Profile.model_validate(fields)
