"""Ours: one model with a small adapter per reward, which learns from the weighted rewards at drawn weights."""

from collections.abc import Mapping

from torch import Tensor

from prism_rewards import Reward
from prism_train.algorithms.pooled import Pooled
from prism_train.algorithms.weightings import draw_weights
from prism_train.settings.config import TrainConfig


class Blend(Pooled):
    def setup(self, config: TrainConfig, rewards: Mapping[str, Reward]) -> None:
        super().setup(config, rewards)
        self.blended = tuple(name for name in rewards if name not in config.always_on)

    def weights(self, step: int) -> Tensor:
        return draw_weights(self.config, dict(zip(self.reward_names, self._shares, strict=True)), step)

    def coefficients(self, weights: Tensor) -> Tensor:
        """The weights as a request gives them: without the rewards that are always on, and summing to 1."""
        own = weights[:, [self.reward_names.index(name) for name in self.blended]]
        return own / own.sum(1, keepdim=True)
