"""A policy that the trained one is compared with: the base model, or a teacher."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from prism_infer import Policy
from prism_infer.internal import Group, with_adapters
from prism_train.learner.head import Head, Mix, logprob_of
from prism_train.learner.micro_batch import MicroBatch


class Frozen:
    """`policy`, with each group read at the branches' `factors` for it."""

    def __init__(self, policy: Policy, factors: Callable[[Group], tuple[float, ...]], temperature: float) -> None:
        self.head = Head(policy, temperature, policy.model.dtype)
        self._config, self._offsets, self._factors = policy.config, policy.scaled_offsets, factors
        self._model = with_adapters(policy.model, policy.reward_adapters)

    @torch.no_grad()
    def mix(self, batch: MicroBatch) -> Mix:
        if batch.policy is not self._config:
            batch = dataclasses.replace(batch, policy=self._config)
        sizes = torch.tensor([sum(map(len, group.completions)) for group in batch.groups])
        factors = torch.tensor([self._factors(group) for group in batch.groups]).repeat_interleave(sizes, 0).T
        lanes = factors.any(1).nonzero()[:, 0].tolist()
        return Mix(batch.features(self._model, self._offsets[lanes]), factors[lanes].to(batch.tokens.device))

    @torch.no_grad()
    def logprobs(self, batch: MicroBatch) -> Tensor:
        """Of the batch's tokens. -> [T]."""
        with self.head.autocast(batch.tokens.device):
            return self.head.values(self.mix(batch), logprob_of(batch.tokens))
