"""GRPO-Sum: add the weighted rewards, then standardise within the group."""

from torch import Tensor

from prism_core import sum_advantages
from prism_train.algorithms.algorithm import Algorithm


class GrpoSum(Algorithm):
    def advantages(self, rewards: Tensor, weights: Tensor) -> Tensor:
        return sum_advantages(rewards, weights)
