"""Scoring a policy or a plain model on one test set, and keeping every reply."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from datasets import Dataset

from prism_infer import Policy, Sampling
from prism_infer.internal import Weights, set_template, write_atomically
from prism_rewards import Reward
from prism_rewards.internal import import_reference
from prism_train import TrainConfig
from prism_train.internal import Decoder, Prompts, standard_error, try_policy


def mean_reward(row: Mapping[str, Any], text: str, rewards: Mapping[str, float | None]) -> dict[str, float | None]:
    scored = [value for value in rewards.values() if value is not None]
    return {**rewards, "Avg": fmean(scored) if scored else None}


def prompting_of(config: TrainConfig) -> dict[str, Any]:
    names = ("chat_template", "system_prompt", "chat_template_kwargs", "tools", "tools_column", "raw_prompts")
    return {name: getattr(config, name) for name in names}


def prompt_as(policy: Policy, settings: Mapping[str, Any]) -> None:
    """Have a plain model prompted as a run would be, which saves that in its policy."""
    set_template(
        policy.tokenizer, settings["chat_template"], settings["system_prompt"], settings["chat_template_kwargs"]
    )
    own = {name: settings[name] for name in ("tools", "raw_prompts") if settings[name] is not None}
    policy.config = policy.config.model_copy(update=own | {"tools_column": settings["tools_column"]})


def evaluate(
    decoder: Decoder,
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
    prompts = Prompts.for_policy(
        dataset, decoder.policy, sampling.max_new_tokens, most=max_prompt_length, drop_overlong=True
    )
    rows = {number: prompts.row(number) for number in prompts.sample(limit)}
    columns, lines, measure_reply = defaultdict(list), [], import_reference(measure)
    trials = try_policy(
        decoder, rows, rewards, sampling, weights=weights, gamma=gamma, strength=strength, progress=progress
    )
    for trial in trials:
        reply = trial.completion
        metrics = {
            **measure_reply(rows[trial.number], trial.opening + reply.text, trial.rewards),
            "Tokens": len(reply.token_ids),
            "Cut off %": 100.0 * (reply.finish_reason == "length"),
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
