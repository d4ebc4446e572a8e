"""GDPO: standardise each reward within the group, add them, and standardise over the step."""

from torch import Tensor

from prism_core import gdpo_advantages
from prism_train.algorithms.algorithm import Algorithm


class Gdpo(Algorithm):
    def advantages(self, rewards: Tensor, weights: Tensor) -> Tensor:
        return gdpo_advantages(rewards, weights)
