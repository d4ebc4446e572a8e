"""What the trainer asks of an algorithm. Subclass `Algorithm` or `BranchedAlgorithm` to bring your own."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from prism_core import mixture_alpha
from prism_infer import Branch
from prism_infer.internal import make_branches, normalize_weights
from prism_rewards import Reward
from prism_train.algorithms.weightings import draw_weights, places
from prism_train.settings.config import TrainConfig, check_always_on


class Algorithm(ABC):
    """Trains an ordinary policy, with a single branch. Only `advantages` must be written.

    Every rank has its own copy and sees the whole step, so the copies stay equal as long as any random draw is
    seeded by the step. Tensors are float64, on the CPU.
    """

    config: TrainConfig
    reward_names: list[str]
    reward_weights: list[float]  # as the config gives them, and 1 each if it does not
    branches: tuple[Branch, ...]
    blended: tuple[str, ...] = ()  # the rewards that get an adapter of their own

    def setup(self, config: TrainConfig, rewards: Mapping[str, Reward]) -> None:
        """Called once, before the model loads. Extend it to check settings or to size your state."""
        self.config, self.reward_names = config, list(rewards)
        given = dict.fromkeys(rewards, 1.0) if config.reward_weights is None else config.reward_weights
        self._shares = normalize_weights(given, self.reward_names)
        self.reward_weights = [given[name] for name in rewards]
        self.branches = make_branches(self.reward_names, shared=True, negative=False)
        check_always_on(config, given)

    def policy_fields(self) -> dict[str, Any]:
        """What it decides of the saved policy's config. A baseline's has no weights."""
        if not self.blended and self.branches[0].role != "reward":
            return {"branches": self.branches, "default_weights": {}}
        shares = dict(zip(self.reward_names, self._shares, strict=True))
        return {
            "branches": self.branches,
            "blended": self.blended,
            "always_on": {name: share for name, share in shares.items() if name in self.config.always_on},
            "default_weights": {name: share for name, share in shares.items() if name not in self.config.always_on},
        }

    def weights(self, step: int) -> Tensor:
        """The trade-off at which each of the step's prompts is sampled. Steps count from 1. -> [B,N]."""
        return torch.tensor(self.reward_weights, dtype=torch.float64).expand(self.config.prompts_per_step, -1)

    def coefficients(self, weights: Tensor) -> Tensor:
        """Each branch's factor in the mixture at `weights`. -> [B,K]."""
        return torch.ones(len(weights), 1)

    @abstractmethod
    def advantages(self, rewards: Tensor, weights: Tensor) -> Tensor:
        """From the step's rewards [B,G,N], with NaN where one is missing, and the `weights` that sampled it.

        Returns:
            [B,G] to train the policy that sampled, or [B,G,K] to train each branch on its own advantage.
        """

    def metrics(self) -> dict[str, float]:
        """What to log besides, after each call of `advantages`."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """The attributes that last from step to step, for checkpoints: tensors, numbers, strings, lists and dicts."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)


class BranchedAlgorithm(Algorithm):
    """Trains a policy that can be steered: a branch per reward, and a negative one."""

    def setup(self, config: TrainConfig, rewards: Mapping[str, Reward]) -> None:
        super().setup(config, rewards)
        self.branches = make_branches(self.reward_names, negative=config.negative_branch)

    def weights(self, step: int) -> Tensor:
        """The default weights. With a concentration, all but `default_weight_share` of the prompts draw their own."""
        return draw_weights(self.config, dict(zip(self.reward_names, self._shares, strict=True)), step)

    def coefficients(self, weights: Tensor) -> Tensor:
        """α = (1 + γ)·w and then −γ, for `weights` that sum to 1."""
        if not self.config.negative_branch:
            return weights.float()
        gamma = self.config.gamma
        return torch.cat([mixture_alpha(weights.float(), gamma), torch.full((len(weights), 1), -gamma)], 1)

    def places(self, step: int) -> Tensor:
        """How many prompts of the run come before each of the step's. -> [B]."""
        return places(self.config, step)
