"""What an update learns from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from prism_infer.internal import Group


@dataclass(frozen=True)
class Rollouts:
    """One rank's share of a step. Log-probs run over its T completion tokens, in order and without padding.

    Args:
        coefficients: [B,K], the mixture that sampled each group; for a blend, its weights [B,N].
        advantages: [B,G,K] if each branch has its own, else [B,G,1].
        sampler_logprobs: the mixture's, as the engine computed them.
        old_logprobs: the mixture's, as the learner computes them before it learns from these rollouts. They are the
            ratio's denominator. None means that a step has one update, whose own forward pass gives them.
        reference_logprobs: the base model's, for the KL term.
        finished: [B,G], false where a completion was cut off.
    """

    groups: list[Group]
    coefficients: Tensor
    advantages: Tensor
    sampler_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    finished: Tensor | None = None

    @classmethod
    def unweighted(cls, groups: Sequence[Group], coefficients: Tensor | None = None) -> Self:
        """For a single branch and an objective that uses no advantages."""
        coefficients = torch.ones(len(groups), 1) if coefficients is None else coefficients
        return cls(list(groups), coefficients, torch.ones(len(groups), len(groups[0].completions), 1))

    def mini_batches(self, count: int) -> list["Rollouts"]:
        """Deal the groups into `count` parts in turn, so that a part holds the same prompts on any number of ranks."""
        sizes = torch.tensor([sum(map(len, group.completions)) for group in self.groups])
        part_of_token = (torch.arange(len(sizes)) % count).repeat_interleave(sizes)

        def select(logprobs: Tensor | None, part: int) -> Tensor | None:
            return None if logprobs is None else logprobs[part_of_token == part]

        return [
            Rollouts(
                self.groups[part::count],
                self.coefficients[part::count],
                self.advantages[part::count],
                select(self.sampler_logprobs, part),
                select(self.old_logprobs, part),
                select(self.reference_logprobs, part),
                None if self.finished is None else self.finished[part::count],
            )
            for part in range(count)
        ]
