"""The paper's method: each branch learns from its own advantage. Its ablations are here too."""

from collections.abc import Mapping

import torch
from torch import Tensor

from prism_core import gdpo_advantages, group_advantages, negative_advantages, positive_advantages
from prism_infer.internal import make_branches
from prism_rewards import Reward
from prism_train.algorithms.algorithm import BranchedAlgorithm
from prism_train.settings.config import TrainConfig


class Prism(BranchedAlgorithm):
    def setup(self, config: TrainConfig, rewards: Mapping[str, Reward]) -> None:
        super().setup(config, rewards)
        self.branches = make_branches(list(rewards), shared=config.shared_positive, negative=config.negative_branch)

    def weights(self, step: int) -> Tensor:
        """Under the ablations these weigh branches and not rewards: the one that samples alone, or the shared one."""
        if self.config.individual_rollouts:
            return torch.eye(len(self.branches))[self.places(step) % len(self.branches)]
        return torch.ones(self.config.prompts_per_step, 1) if self.config.shared_positive else super().weights(step)

    def coefficients(self, weights: Tensor) -> Tensor:
        return weights if self.config.individual_rollouts else super().coefficients(weights)

    def advantages(self, rewards: Tensor, weights: Tensor) -> Tensor:
        config, scores = self.config, group_advantages(rewards)
        own = gdpo_advantages(rewards, self.reward_weights)[..., None] if config.shared_positive else scores
        columns = [positive_advantages(own)]
        if config.negative_branch:
            columns.append(negative_advantages(scores, config.negative_weighting, mask=~rewards.isnan())[..., None])
        advantages = torch.cat(columns, -1)
        if config.individual_rollouts:  # a branch learns from 1/K of the tokens, and the loss is divided by them all
            return advantages * weights[:, None] * len(self.branches)
        return advantages
