"""A profile says what the benchmark runs. The built-in ones are the YAML files in `profiles/`."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, Field

from prism_infer import PrismError
from prism_infer.internal import blame

PACKAGE = Path(__file__).parent.parent

# The rows of the main tables: a title, and the settings that make the method.
METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "base": ("Base model", {}),
    "grpo-sum": ("GRPO-Sum", {"method": "grpo-sum"}),
    "grpo-product": ("GRPO-Product", {"method": "grpo-product"}),
    "gdpo": ("GDPO", {"method": "gdpo"}),
    "prism": ("PRISM", {"method": "prism", "update": "branch"}),
    "frontier": ("Frontier", {"method": "prism", "update": "frontier"}),
}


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
    seeds: list[int] | None = None

    def metric_of(self, reward: str) -> str:
        return self.reward_metrics.get(reward, f"rewards/{reward}")


class Profile(_Strict):
    """Args:
    learning_rate_factors: every method tries the recipe's rates times each, with every seed, on validation rows.
    workers: cells computed at once, which share the cores. With several GPUs, each also evaluates a cell.
    launcher: what starts a training cell, such as torchrun and its flags, in place of one Python process.
    miniature: how to pretrain the model that a recipe calls `miniature`.
    speed: arguments of the decoding benchmark.
    """

    about: str
    tasks: dict[str, Task]
    tables: list[str]
    methods: list[str] = list(METHODS)
    seeds: list[int] = Field([0, 1, 2], min_length=1)
    learning_rate_factors: list[float] = Field([1.0], min_length=1)
    validation_rows: int = 200
    eval_temperature: float = 0.0
    steered_tasks: list[str] = ["tools"]
    pareto_task: str = "safety"
    workers: int = Field(1, ge=1)
    launcher: list[str] = []
    miniature: dict[str, int] = {}
    speed: dict[str, Any] = {}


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
