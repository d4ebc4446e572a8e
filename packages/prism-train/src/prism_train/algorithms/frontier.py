"""Ours: the mixture learns from the weighted rewards, at weights that each prompt draws."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from prism_core import group_variance, pooled_advantages
from prism_rewards import Reward
from prism_train.algorithms.algorithm import BranchedAlgorithm
from prism_train.settings.config import TrainConfig


class Frontier(BranchedAlgorithm):
    """Each reward is scaled by its variance within groups, averaged over the run so far."""

    def setup(self, config: TrainConfig, rewards: Mapping[str, Reward]) -> None:
        super().setup(config, rewards)
        self.variance = torch.zeros(len(rewards), dtype=torch.float64)  # summed over steps
        self.steps = torch.tensor(0)

    def advantages(self, rewards: Tensor, weights: Tensor) -> Tensor:
        self.variance, self.steps = self.variance + group_variance(rewards), self.steps + 1
        alpha = self.coefficients(weights)[:, : len(self.reward_names)]
        return pooled_advantages(rewards, alpha, self.variance / self.steps)

    def state_dict(self) -> dict[str, Any]:
        return {"variance": self.variance, "steps": self.steps}
