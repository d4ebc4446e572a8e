"""Sampling groups of completions from a policy in training, shared out over the ranks."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from prism_infer import Completion, Request
from prism_infer.engine.request import derive_seed
from prism_infer.model.packing import Group
from prism_train.data.prompts import Prompts
from prism_train.learner.learner import Learner
from prism_train.run.loop import Loop


def sample(
    loop: Loop,
    learner: Learner,
    prompts: Prompts,
    numbers: Sequence[int],
    coefficients: Tensor | None,
    count: int,
    *,
    purpose: int | str,
) -> list[list[Completion]]:
    """`count` completions of each row in `numbers`, from all ranks, at `coefficients` [B,K] or the default weights.

    A completion's seed depends on its place in the whole step, not on the rank that draws it.
    """
    config = loop.config
    with learner.policy() as policy:
        requests = [
            Request(
                prompts.ids(numbers[b]),
                policy.config.coefficients() if coefficients is None else tuple(coefficients[b].tolist()),
                dataclasses.replace(config.sampling, seed=derive_seed(config.seed, purpose, b, g)),
            )
            for b in loop.cluster.share(range(len(numbers)))
            for g in range(count)
        ]

        def decode() -> list[Completion]:
            with loop.interrupts.immediate():
                return policy.decode(requests, max_batch_size=config.max_batch_size, kv_budget_gb=config.kv_budget_gb)

        completions = [completion for part in loop.cluster.together(decode) for completion in part]
    return [completions[start : start + count] for start in range(0, len(completions), count)]


def as_groups(
    prompts: Prompts, numbers: Sequence[int], groups: Sequence[Sequence[Completion]], chosen: Sequence[int]
) -> list[Group]:
    return [Group(prompts.ids(numbers[b]), [completion.token_ids for completion in groups[b]]) for b in chosen]
