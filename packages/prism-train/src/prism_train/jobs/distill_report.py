"""A student beside its teacher, on held-out prompts."""

import dataclasses
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch

from prism_infer import Policy
from prism_infer.internal import Group
from prism_rewards import Reward
from prism_train.learner.frozen import Frozen
from prism_train.learner.micro_batch import micro_batches
from prism_train.learner.objectives import Imitate
from prism_train.learner.routing import Forward
from prism_train.rollout.rollouts import Rollouts
from prism_train.rollout.trial import Row, try_policy
from prism_train.settings.config import TrainConfig

Rows = Mapping[int, Row]


def compare(
    teacher: Policy,
    student: Policy,
    objective: Imitate,
    config: TrainConfig,
    rows: Rows,
    rewards: Mapping[str, Reward],
    steering: Mapping[str, Any],
) -> dict[str, Any]:
    """Their rewards and lengths, and the student's KL. Of the teacher's `steering`, a blend takes the weights."""
    sampling = dataclasses.replace(config.sampling, seed=config.seed)
    weights = steering["weights"] if student.config.blended else None
    options: dict[str, Any] = {"timeout_s": config.reward_timeout_s, "max_batch_size": config.max_batch_size}
    trials = {
        "teacher": try_policy(teacher, rows, rewards, sampling, **steering, **options),
        "student": try_policy(student, rows, rewards, sampling, weights=weights, **options),
    }
    groups = [Group(trial.prompt_ids, [trial.completion.token_ids]) for trial in trials["student"]]
    rollouts = Rollouts.unweighted(groups, torch.tensor([student.config.coefficients(weights)] * len(groups)))
    frozen = Frozen(student, lambda _: (1.0,), config.temperature)
    batches = micro_batches(rollouts, [1] * len(groups), student.config, student.model.device)
    passes = (Forward(batch, frozen.mix(batch).features, frozen.head, has_negative=False) for batch in batches)
    total = sum(objective(forward)["loss"].item() for forward in passes)
    report: dict[str, Any] = {"prompts": len(rows), "kl_per_token": total / sum(len(batch.tokens) for batch in batches)}
    for name, results in trials.items():
        scored = {reward: [t.rewards[reward] for t in results if t.rewards[reward] is not None] for reward in rewards}
        report[name] = {
            "rewards": {reward: fmean(values) if values else None for reward, values in scored.items()},  # type: ignore[arg-type]
            "mean_length": fmean(len(trial.completion.token_ids) for trial in results),
        }
    return report
