"""The slices of rollouts that one forward pass takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor
from transformers import PreTrainedModel

from prism_infer import PolicyConfig
from prism_infer.internal import Group, Packing, folds, pack, packed_forward, rows_forward
from prism_train.rollout.rollouts import Rollouts


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """The fields of `Rollouts`, per token, over the T completion tokens of `groups`."""

    groups: list[Group]
    policy: PolicyConfig  # whose prefix the forward pass puts on the prompts
    tokens: Tensor  # [T]
    coefficients: Tensor  # [K,T]
    advantages: Tensor  # [K,T] or [1,T]
    sampler_logprobs: Tensor | None  # [T]
    old_logprobs: Tensor | None  # [T]
    reference_logprobs: Tensor | None  # [T]
    loss_weights: Tensor | None  # [T]

    @cached_property
    def packing(self) -> Packing:
        return pack(self._fed_groups(), self.policy.prefix_length, self.tokens.device)

    def completion_means(self, values: Tensor) -> Tensor:
        """Each token's value replaced by its completion's mean. [K,T] -> [K,T]."""
        lengths = [len(completion) for group in self.groups for completion in group.completions]
        return torch.cat([part.mean(1, keepdim=True).expand_as(part) for part in values.split(lengths, 1)], 1)

    def features(self, model: PreTrainedModel, offsets: Tensor, *, training: bool = False) -> Tensor:
        """The model's features under each of the scaled `offsets`. -> [K,T,F]."""
        if folds(model):
            return packed_forward(model, self.packing, offsets, training=training)[0]
        return rows_forward(model, self._fed_groups(), offsets)

    def _fed_groups(self) -> list[Group]:
        return [replace(group, prompt_ids=(*group.prompt_ids, *self.policy.inserted_ids)) for group in self.groups]


def micro_batches(
    rollouts: Rollouts,
    sizes: Sequence[int],
    policy: PolicyConfig,
    device: torch.device,
    loss_weights: Tensor | None = None,
) -> list[MicroBatch]:
    """Slices of that many completions each. A slice may end inside a group."""
    members = [(b, g) for b, group in enumerate(rollouts.groups) for g in range(len(group.completions))]
    factors, scales = zip(*map(policy.split, rollouts.coefficients.tolist()), strict=True)
    coefficients, batches, start = torch.tensor(factors), [], 0
    for first, last in pairwise(accumulate(sizes, initial=0)):
        part = members[first:last]
        groups = [
            Group(rollouts.groups[b].prompt_ids, [rollouts.groups[b].completions[g] for _, g in run], scales[b])
            for b, run in groupby(part, lambda member: member[0])
        ]
        rows, columns, tokens = torch.tensor(
            [(b, g, token) for b, g in part for token in rollouts.groups[b].completions[g]]
        ).T
        span = slice(start, start + len(tokens))
        batches.append(
            MicroBatch(
                groups,
                policy,
                tokens.to(device),
                coefficients[rows].T.to(device),
                rollouts.advantages[rows, columns].T.to(device),
                _part(rollouts.sampler_logprobs, span, device),
                _part(rollouts.old_logprobs, span, device),
                _part(rollouts.reference_logprobs, span, device),
                None if loss_weights is None else loss_weights[rows, columns].to(device),
            )
        )
        start = span.stop
    return batches


def _part(logprobs: Tensor | None, span: slice, device: torch.device) -> Tensor | None:
    return None if logprobs is None else logprobs[span].to(device)
