"""GRPO-Product: map each reward to [0, 1] by its bounds, multiply, then standardise within the group."""

from collections.abc import Mapping

import torch
from torch import Tensor

from prism_core import product_advantages
from prism_infer import PrismError
from prism_rewards import Reward, bounds_of
from prism_train.algorithms.algorithm import Algorithm
from prism_train.settings.config import TrainConfig


class GrpoProduct(Algorithm):
    def setup(self, config: TrainConfig, rewards: Mapping[str, Reward]) -> None:
        super().setup(config, rewards)
        self._bounds = {name: bounds for name, reward in rewards.items() if (bounds := bounds_of(reward))}
        if unbounded := [name for name in rewards if name not in self._bounds]:
            raise PrismError(
                f"grpo-product needs the range of reward {unbounded[0]!r}: "
                "use prism_rewards.bounded, or `bounds: [low, high]` or `bounds: sigmoid` in a recipe"
            )

    def advantages(self, rewards: Tensor, weights: Tensor) -> Tensor:
        columns = []
        for (name, bounds), values in zip(self._bounds.items(), rewards.unbind(-1), strict=True):
            unit = values.sigmoid() if bounds == "sigmoid" else (values - bounds[0]) / (bounds[1] - bounds[0])
            if (outside := (unit < -1e-6) | (unit > 1 + 1e-6)).any():
                raise PrismError(f"reward {name!r} returned {values[outside][0]:g}, outside its bounds {bounds}")
            columns.append(unit.clamp(0, 1))
        return product_advantages(torch.stack(columns, -1))
