"""Ours: the mixture learns from the weighted rewards, at weights that each prompt draws."""

from torch import Tensor

from prism_train.algorithms.algorithm import BranchedAlgorithm
from prism_train.algorithms.pooled import Pooled


class Frontier(Pooled, BranchedAlgorithm):
    def advantages(self, rewards: Tensor, weights: Tensor) -> Tensor:
        alpha = self.coefficients(weights)[:, : len(self.reward_names)]
        return super().advantages(rewards, alpha)
