"""Sampling groups of completions from a policy in training, shared out over the ranks."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from prism_infer import Completion, Engine, Policy, Request
from prism_infer.internal import Group, Weights, derive_seed, free_gb, opened_thought
from prism_train.data.prompts import Prompts
from prism_train.ranks.cluster import Cluster
from prism_train.rollout.rollouts import Rollouts
from prism_train.settings.config import TrainConfig


@dataclass(frozen=True)
class Samples:
    """The whole step's, on every rank. `groups[b]` answers row `numbers[b]` of `prompts`, at `coefficients[b]`."""

    prompts: Prompts
    numbers: Sequence[int]
    coefficients: Tensor
    groups: list[list[Completion]]
    openings: Sequence[str]  # what each prompt wrote of its reply's thought

    @property
    def completions(self) -> list[Completion]:
        return [completion for group in self.groups for completion in group]

    def rollouts(self, cluster: Cluster, advantages: Tensor | None = None) -> Rollouts:
        """This rank's share, given the whole step's advantages or none at all."""
        mine = list(cluster.share(range(len(self.numbers))))
        groups = [Group(self.prompts.ids(self.numbers[b]), [c.token_ids for c in self.groups[b]]) for b in mine]
        if advantages is None:
            return Rollouts.unweighted(groups, self.coefficients[mine])
        logprobs = torch.tensor([value for b in mine for completion in self.groups[b] for value in completion.logprobs])
        finished = torch.tensor([[c.finish_reason != "length" for c in self.groups[b]] for b in mine])
        return Rollouts(groups, self.coefficients[mine], advantages[mine], sampler_logprobs=logprobs, finished=finished)


@dataclass
class Sampler:
    """A completion's seed follows from its place in the whole step, not from the rank that draws it.

    It keeps one engine for all of a learner's policies.

    Args:
        longest_prompt: of all that it will be given.
        update_gb: what the engine must leave of a GPU.
    """

    config: TrainConfig
    cluster: Cluster
    longest_prompt: int = 0
    update_gb: float = 0.0
    _engine: Engine | None = None

    def release(self) -> None:
        self._engine = None

    def groups(
        self, policy: Policy, prompts: Prompts, numbers: Sequence[int], step: int, coefficients: Tensor | None = None
    ) -> Samples:
        """A group for each row in `numbers`, at `coefficients` [B,K] or the default weights."""
        if coefficients is None:
            coefficients = _repeated(policy, None, len(numbers))
        return self._sample(policy, prompts, numbers, coefficients, count=self.config.num_generations, purpose=step)

    def once_each(self, policy: Policy, prompts: Prompts, weights: Weights = None) -> Samples:
        """One completion of every prompt, with the same seeds each time, for evaluation."""
        coefficients = _repeated(policy, weights, len(prompts.numbers))
        return self._sample(policy, prompts, prompts.numbers, coefficients, count=1, purpose="eval")

    def _sample(
        self,
        policy: Policy,
        prompts: Prompts,
        numbers: Sequence[int],
        coefficients: Tensor,
        *,
        count: int,
        purpose: int | str,
    ) -> Samples:
        config, cluster = self.config, self.cluster
        requests = [
            Request(
                prompts.ids(numbers[b]),
                tuple(coefficients[b].tolist()),
                dataclasses.replace(config.sampling, seed=derive_seed(config.seed, purpose, b, g)),
                prompts.starts_turn(numbers[b]),
            )
            for b in cluster.share(range(len(numbers)))
            for g in range(count)
        ]

        def decode() -> list[Completion]:
            with cluster.interrupts.immediate():
                return list(self._engine_for(policy).in_order(requests))

        completions = [completion for part in cluster.together(decode) for completion in part]
        groups = [completions[start : start + count] for start in range(0, len(completions), count)]
        openings = [opened_thought(policy.vocabulary, prompts.ids(number)) for number in numbers]
        return Samples(prompts, numbers, coefficients, groups, openings)

    def _engine_for(self, policy: Policy) -> Engine:
        config, device, shape = self.config, self.cluster.device, policy.config
        if self._engine is None:
            entries = self.longest_prompt + len(shape.branches) * (shape.prefix_length + config.max_completion_length)
            budget = config.kv_budget_gb
            if budget is None and device.type == "cuda":
                budget = max(free_gb(device) - self.update_gb, free_gb(device) / 5) / 2
            self._engine = Engine(
                policy, row_entries=entries, max_batch_size=config.max_batch_size, kv_budget_gb=budget
            )
        elif self._engine.policy is not policy:
            self._engine.refresh(policy)
        return self._engine


def _repeated(policy: Policy, weights: Weights, count: int) -> Tensor:
    return torch.tensor(policy.config.coefficients(weights)).expand(count, -1)
