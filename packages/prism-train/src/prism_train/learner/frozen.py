"""A policy that the trained one is compared with: the base model, or a teacher."""

import dataclasses

import torch
from torch import Tensor

from prism_infer import Policy
from prism_infer.internal import compose_branches
from prism_train.learner.head import Head, logprob_of
from prism_train.learner.micro_batch import MicroBatch


class Frozen:
    """`policy` at fixed `coefficients`, one per branch."""

    def __init__(self, policy: Policy, coefficients: tuple[float, ...], temperature: float) -> None:
        self.head = Head(policy, temperature, policy.model.dtype)
        lanes = [branch for branch, coefficient in enumerate(coefficients) if coefficient]
        self._config, self._model, self._offsets = policy.config, policy.model, policy.scaled_offsets[lanes]
        self._coefficients = torch.tensor(coefficients)[lanes]
        self._has_negative = policy.config.branches[lanes[-1]].role == "negative"

    @torch.no_grad()
    def features(self, batch: MicroBatch) -> Tensor:
        """The mixture's. -> [T,F]."""
        if batch.policy is not self._config:
            batch = dataclasses.replace(batch, policy=self._config)
        features = batch.features(self._model, self._offsets)
        return compose_branches(features, self._coefficients, has_negative=self._has_negative)

    @torch.no_grad()
    def logprobs(self, batch: MicroBatch) -> Tensor:
        """Of the batch's tokens. -> [T]."""
        with self.head.autocast(batch.tokens.device):
            return self.head.values(self.features(batch), logprob_of(batch.tokens))
