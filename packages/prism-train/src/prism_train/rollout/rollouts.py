"""Rollouts with their advantages, and the slices of them that one forward pass takes."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor
from transformers import PreTrainedModel

from prism_infer.model.loading import folds
from prism_infer.model.packing import Group, Packing, packed_forward
from prism_infer.model.rows import rows_forward


@dataclass(eq=False)
class MicroBatch:
    """Per-token tensors over the T completion tokens of `groups`, in order and without padding."""

    groups: list[Group]
    tokens: Tensor  # [T]
    coefficients: Tensor  # [K,T]
    advantages: Tensor  # [K,T] if each branch has its own, else [1,T]
    prefix_length: int
    old_logprobs: Tensor | None = None  # [T]; the mixture's, kept from the first update on these rollouts
    reference_logprobs: Tensor | None = None  # [T]; the base model's, likewise

    @cached_property
    def packing(self) -> Packing:
        return Packing(self.groups, self.prefix_length, self.tokens.device)

    def features(self, model: PreTrainedModel, offsets: Tensor) -> Tensor:
        """Under each of the scaled `offsets`, a folding model's hidden states or another's logits. -> [K,T,F]."""
        if folds(model):
            return packed_forward(model, self.packing, offsets)[0]
        return rows_forward(model, self.groups, offsets)


@dataclass(frozen=True)
class Rollouts:
    """One rank's share of a step."""

    groups: list[Group]
    coefficients: Tensor  # [B,K]
    advantages: Tensor  # [B,G,K] or [B,G,1]

    @classmethod
    def unweighted(cls, groups: list[Group]) -> "Rollouts":
        """For a single branch and an objective that uses no advantages."""
        return cls(groups, torch.ones(len(groups), 1), torch.ones(len(groups), len(groups[0].completions), 1))

    def split(self, count: int, prefix_length: int, device: torch.device) -> list[MicroBatch]:
        """`count` slices of nearly equal numbers of completions. A slice may end inside a group."""
        members = [(b, g) for b, group in enumerate(self.groups) for g in range(len(group.completions))]
        batches = []
        for index in range(count):
            part = members[len(members) * index // count : len(members) * (index + 1) // count]
            groups = [
                Group(self.groups[b].prompt_ids, [self.groups[b].completions[g] for _, g in run])
                for b, run in groupby(part, lambda member: member[0])
            ]
            rows, columns, tokens = torch.tensor(
                [(b, g, token) for b, g in part for token in self.groups[b].completions[g]]
            ).T
            tensors = (tokens, self.coefficients[rows].T, self.advantages[rows, columns].T)
            tokens, coefficients, advantages = (tensor.to(device) for tensor in tensors)
            batches.append(MicroBatch(groups, tokens, coefficients, advantages, prefix_length))
        return batches
