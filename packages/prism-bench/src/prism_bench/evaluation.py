"""Scoring a policy or a plain model on one test set, and keeping every reply."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from datasets import Dataset

from prism_infer import Policy, Sampling
from prism_infer.internal import Weights, write_atomically
from prism_rewards import Reward
from prism_rewards.internal import import_reference
from prism_train.internal import Prompts, standard_error, try_policy


def mean_reward(row: Mapping[str, Any], text: str, rewards: Mapping[str, float | None]) -> dict[str, float | None]:
    scored = [value for value in rewards.values() if value is not None]
    return {**rewards, "Avg": fmean(scored) if scored else None}


def evaluate(
    policy: Policy,
    dataset: Dataset,
    rewards: Mapping[str, Reward],
    measure: str,
    sampling: Sampling,
    completions_file: Path,
    *,
    weights: Weights = None,
    gamma: float | None = None,
    strength: float | None = None,
    limit: int | None = None,
    max_prompt_length: int | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Each metric's mean and standard error over rows. Prompts that do not fit are dropped and counted.

    Replies are saved by row number and without their prompts, since GPQA's must not be published.
    """
    prompts = Prompts.for_policy(dataset, policy, sampling.max_new_tokens, most=max_prompt_length, drop_overlong=True)
    rows = {number: prompts.row(number) for number in prompts.sample(limit)}
    columns, lines, measure_reply = defaultdict(list), [], import_reference(measure)
    trials = try_policy(
        policy, rows, rewards, sampling, weights=weights, gamma=gamma, strength=strength, progress=progress
    )
    for trial in trials:
        reply = trial.completion
        metrics = {
            **measure_reply(rows[trial.number], trial.opening + reply.text, trial.rewards),
            "Tokens": len(reply.token_ids),
        }
        line = {"row": trial.number, "completion": reply.text, "finish_reason": reply.finish_reason}
        lines.append(json.dumps(line | {"rewards": trial.rewards, "metrics": metrics}) + "\n")
        for name, value in (metrics | {f"rewards/{name}": value for name, value in trial.rewards.items()}).items():
            if value is not None:
                columns[name].append(value)
    write_atomically(completions_file, "".join(lines))
    return {
        "n": len(rows),
        "overlong": len(dataset) - len(prompts.numbers),
        "metrics": {name: [fmean(values), standard_error(values)] for name, values in columns.items()},
    }
