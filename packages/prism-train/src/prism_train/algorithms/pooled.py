"""The advantage that frontier and blend share: the weighted rewards, each on a scale pooled over many groups."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from prism_core import group_variance, pooled_advantages
from prism_rewards import Reward
from prism_train.algorithms.algorithm import Algorithm
from prism_train.settings.config import TrainConfig

# The memory is long because a reward that saturates varies less: a scale that followed it would raise its weight,
# until it had won outright.
WINDOW_STEPS = 500
OUTLIER = 25.0  # times the upper quartile


def robust_mean(variances: Tensor) -> Tensor:
    """A group counts for at most `OUTLIER` times the upper quartile of those that vary at all."""
    varying = variances[variances > 0]
    if not len(varying):
        return variances.new_zeros(())
    return variances.clamp(max=OUTLIER * varying.quantile(0.75, interpolation="lower")).mean()


class Pooled(Algorithm):
    """Each reward is scaled by its variance within the latest groups that it scored."""

    def setup(self, config: TrainConfig, rewards: Mapping[str, Reward]) -> None:
        super().setup(config, rewards)
        self.variances = [torch.zeros(0, dtype=torch.float64) for _ in rewards]  # of each reward, group by group

    def advantages(self, rewards: Tensor, weights: Tensor) -> Tensor:
        for index, scores in enumerate(rewards.unbind(-1)):
            scored = scores[scores.isfinite().sum(1) > 1]
            if len(scored):
                latest = torch.cat([self.variances[index], group_variance(scored.T[None])])
                self.variances[index] = latest[-WINDOW_STEPS * len(rewards) :]
        return pooled_advantages(rewards, weights, self._pooled())

    def metrics(self) -> dict[str, float]:
        scales = zip(self.reward_names, self._pooled().sqrt().tolist(), strict=True)
        return {f"rewards/{name}/scale": scale for name, scale in scales}

    def state_dict(self) -> dict[str, Any]:
        return {"variances": self.variances}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "steps" in state:  # run format 1 has the sum of the steps' mean variances
            groups = min(WINDOW_STEPS, int(state["steps"])) * self.config.prompts_per_step
            state = {"variances": [mean.repeat(groups) for mean in state["variance"] / state["steps"]]}
        super().load_state_dict(state)

    def _pooled(self) -> Tensor:
        return torch.stack([robust_mean(variances) for variances in self.variances])
