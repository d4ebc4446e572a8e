"""Where the methods differ: which mixture samples each prompt, and how rewards become advantages."""

from collections.abc import Mapping

import torch
from torch import Tensor

from prism_core import (
    gdpo_advantages,
    group_advantages,
    group_variance,
    mixture_alpha,
    negative_advantages,
    pooled_advantages,
    product_advantages,
    sample_weights,
    sum_advantages,
)
from prism_infer.engine.request import derive_seed
from prism_infer.errors import PrismError
from prism_infer.policy.config import make_branches, normalize_weights
from prism_rewards import Reward, bounds_of
from prism_train.settings.config import TrainConfig


class Method:
    def __init__(self, config: TrainConfig, rewards: Mapping[str, Reward]) -> None:
        self._config, self._names = config, list(rewards)
        self._bounds = [bounds_of(reward) for reward in rewards.values()]
        prism = config.method == "prism"
        self._steers = prism and not config.shared_positive
        self.branches = make_branches(self._names, shared=not self._steers, negative=prism and config.negative_branch)
        self._negative = self.branches[-1].role == "negative"
        given = dict.fromkeys(rewards, 1.0) if config.reward_weights is None else config.reward_weights
        self._shares = normalize_weights(given, self._names)
        self._weights = [given[name] for name in self._names]
        self.default_weights = dict(zip(self._names, self._shares, strict=True)) if self._steers else {}
        if config.num_generations < 2:
            raise PrismError("num_generations must be 2 or more, since advantages compare a prompt's completions")
        if config.method == "grpo-product" and None in self._bounds:
            raise PrismError(
                f"grpo-product needs the range of reward {self._names[self._bounds.index(None)]!r}: "
                "use prism_rewards.bounded, or `bounds: [low, high]` or `bounds: sigmoid` in a recipe"
            )

    def coefficients(self, step: int) -> Tensor:
        """The mixture that samples each of the step's prompts, on all ranks. -> [B,K]."""
        config, prompts, branches = self._config, self._config.prompts_per_step, len(self.branches)
        places = torch.arange((step - 1) * prompts, step * prompts)
        if config.individual_rollouts:
            return torch.eye(branches)[places % branches]
        weights = torch.tensor(self._shares if self._steers else [1.0]).expand(prompts, -1)
        if self._steers and config.weight_concentration:
            seed = derive_seed(config.seed, "weights", step)
            drawn = sample_weights(prompts, len(self._names), config.weight_concentration, seed=seed)
            share = config.default_weight_share
            at_default = ((places.double() + 1) * share).floor() > (places.double() * share).floor()  # evenly spread
            weights = torch.where(at_default[:, None], weights, drawn)
        if not self._negative:
            return weights
        return torch.cat([mixture_alpha(weights, config.gamma), torch.full((prompts, 1), -config.gamma)], 1)

    def advantages(self, rewards: Tensor, coefficients: Tensor, memory: dict[str, Tensor]) -> Tensor:
        """From all ranks' rewards [B,G,N]: [B,G,K] for `branch`, else [B,G,1]. `memory` lasts from step to step."""
        config = self._config
        match config.rule:
            case "grpo-sum":
                return sum_advantages(rewards, self._weights)[..., None]
            case "grpo-product":
                return product_advantages(self._to_unit(rewards))[..., None]
            case "gdpo":
                return gdpo_advantages(rewards, self._weights)[..., None]
            case "frontier":
                variance = memory.get("variance", 0) + group_variance(rewards)
                memory["variance"], memory["steps"] = variance, memory.get("steps", 0) + torch.tensor(1)
                alpha = coefficients[:, : len(self._names)]
                return pooled_advantages(rewards, alpha, variance / memory["steps"])[..., None]
        own = group_advantages(rewards)
        columns = [own if self._steers else gdpo_advantages(rewards, self._weights)[..., None]]
        if self._negative:
            columns.append(negative_advantages(own, config.negative_weighting, mask=~rewards.isnan())[..., None])
        advantages = torch.cat(columns, -1)
        # A branch then learns from 1/K of the tokens, and the loss is still divided by all of them.
        return advantages * coefficients[:, None] * len(self.branches) if config.individual_rollouts else advantages

    def _to_unit(self, rewards: Tensor) -> Tensor:
        columns = []
        for name, bounds, values in zip(self._names, self._bounds, rewards.unbind(-1), strict=True):
            assert bounds is not None
            unit = values.sigmoid() if bounds == "sigmoid" else (values - bounds[0]) / (bounds[1] - bounds[0])
            if (outside := (unit < -1e-6) | (unit > 1 + 1e-6)).any():
                raise PrismError(f"reward {name!r} returned {values[outside][0]:g}, outside its bounds {bounds}")
            columns.append(unit.clamp(0, 1))
        return torch.stack(columns, -1)
