"""`prism-bench eval`: one model on a task's test sets."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from prism_bench.evaluation import evaluate, prompt_as, prompting_of
from prism_bench.harness.cells import load_rows
from prism_bench.harness.study import Study
from prism_infer import PrismError, Sampling
from prism_infer.internal import Weights, check_unused
from prism_rewards import load_reward
from prism_train.internal import Decoder, Estimate, Table, is_policy, load_any


def score_on_task(
    study: Study,
    model: str,
    task_name: str,
    *,
    recipe_name: str | None,
    sets: Sequence[str] | None,
    limit: int | None,
    weights: Weights,
    gamma: float | None,
    strength: float | None,
    sampling_changes: Mapping[str, Any],
    load_options: Mapping[str, Any],
    command: str,
) -> None:
    """Print each set's metrics, and write them and the replies to the study's folder."""
    task, out = study.task(task_name), study.store.path
    recipe_name = recipe_name or study.last_recipe(task_name)
    recipe = study.recipe(task_name, recipe_name)
    if unknown := set(sets or []) - task.tests.keys():
        raise PrismError(f"unknown test set {min(unknown)!r}; choose from {', '.join(task.tests)}")
    check_unused(out)
    tests = {name: task.tests[name] for name in sets or task.tests}
    data = {name: load_rows(study.test_data(task_name, recipe_name, test)) for name, test in tests.items()}
    defaults = {"max_new_tokens": recipe.config.max_completion_length, "temperature": study.profile.eval_temperature}
    sampling = Sampling(**{**defaults, **sampling_changes})
    rewards = {name: load_reward(spec) for name, spec in recipe.rewards.items()}
    decoder, results = Decoder(load_any(model, **load_options)), {}
    if not is_policy(model):
        prompt_as(decoder.policy, prompting_of(recipe.config))
    out.mkdir(parents=True, exist_ok=True)
    for index, (name, test) in enumerate(tests.items(), 1):
        file = out / f"completions-{index}.jsonl"
        result = evaluate(
            decoder,
            data[name],
            rewards,
            task.measure,
            sampling,
            file,
            weights=weights,
            gamma=gamma,
            strength=strength,
            limit=limit or test.limit,
            max_prompt_length=test.max_prompt_length,
            progress=True,
        )
        results[name] = result | {"completions": file.name}
        (out / "results.json").write_text(json.dumps({"command": command, "sets": results}, indent=2) + "\n")
        rows = [
            [metric, Estimate.of_rows(mean, error, result["n"])] for metric, (mean, error) in result["metrics"].items()
        ]
        Table(f"{name}, n = {result['n']}", ["Metric", "Mean ± 95%"], rows).show()
