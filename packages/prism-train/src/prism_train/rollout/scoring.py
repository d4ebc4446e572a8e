"""Scoring a step's samples, shared out over the ranks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from prism_rewards import Reward, Scores, score
from prism_train.ranks.cluster import Cluster
from prism_train.rollout.sampling import Samples


@dataclass(frozen=True)
class Scored:
    """The whole step's samples, and what the rewards said of each rank's share."""

    samples: Samples
    by_rank: list[Scores]

    def values(self, names: Sequence[str]) -> Tensor:
        """In float64, with NaN for a missing score. -> [B,G,len(names)]."""
        columns = [
            [math.nan if value is None else value for part in self.by_rank for value in part.values.get(name, [])]
            for name in names
        ]
        return torch.tensor(columns, dtype=torch.float64).T.unflatten(0, (len(self.samples.groups), -1))


def trainer_state(
    experiment_name: str, global_step: int = 0, max_steps: int = 1, epoch: float = 0.0
) -> SimpleNamespace:
    """What rewards are told of the run. verl's scorers look in its name for the model's family."""
    return SimpleNamespace(global_step=global_step, max_steps=max_steps, epoch=epoch, experiment_name=experiment_name)


def score_samples(
    samples: Samples, rewards: Mapping[str, Reward], cluster: Cluster, *, timeout_s: float, trainer_state: Any
) -> Scored:
    mine = cluster.share(range(len(samples.numbers)))
    members = [(samples.numbers[b], completion) for b in mine for completion in samples.groups[b]]

    def score_mine() -> Scores:
        rows = {samples.numbers[b]: samples.prompts.row(samples.numbers[b]) for b in mine}
        with cluster.interrupts.immediate():
            return score(
                rewards,
                [rows[number] for number, _ in members],
                [completion.text for _, completion in members],
                [completion.token_ids for _, completion in members],
                row_numbers=[number for number, _ in members],
                timeout_s=timeout_s,
                trainer_state=trainer_state,
                openings=[samples.openings[b] for b in mine for _ in samples.groups[b]],
            )

    return Scored(samples, cluster.together(score_mine if members else Scores))
