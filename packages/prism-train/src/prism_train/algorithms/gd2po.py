"""GD2PO: GDPO without the completions on which the rewards disagree."""

from torch import Tensor

from prism_core import gd2po_advantages
from prism_train.algorithms.algorithm import Algorithm


class Gd2po(Algorithm):
    def advantages(self, rewards: Tensor, weights: Tensor) -> Tensor:
        return gd2po_advantages(rewards, weights, threshold=self.config.gd2po_threshold)
