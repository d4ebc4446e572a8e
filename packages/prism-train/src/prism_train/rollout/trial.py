"""Sampling a finished policy on some rows and scoring the replies, for evaluation, tuning and reports."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prism_infer import Completion, Engine, Policy, Request, Sampling
from prism_infer.internal import DEFAULT_BATCH_SIZE, PerPrompt, Weights, opened_thought
from prism_rewards import Reward, score
from prism_rewards.internal import DEFAULT_TIMEOUT_S
from prism_train.display.progress import progress_bar
from prism_train.rollout.scoring import trainer_state

SCORE_BATCH = 256

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Trial:
    number: int
    prompt_ids: tuple[int, ...]
    opening: str  # what the prompt wrote of the reply's thought
    completion: Completion
    rewards: dict[str, float | None]


@dataclass
class Decoder:
    """A policy with an engine that lasts from trial to trial, so that they share its graphs and its prompts' stems."""

    policy: Policy
    max_batch_size: int = DEFAULT_BATCH_SIZE
    _engine: Engine | None = None

    def in_order(self, requests: Sequence[Request]) -> Iterator[Completion]:
        config, prompts = self.policy.config, {request.prompt_ids for request in requests}
        tail = config.prefix_length + max(request.sampling.max_new_tokens for request in requests)
        entries, rows = max(map(len, prompts)) + len(config.branches) * tail, min(self.max_batch_size, len(requests))
        if self._engine is None or self._engine.row_entries < entries or self._engine.max_rows < rows:
            self._engine = None  # its memory first
            spare = sum(map(len, prompts))
            self._engine = self.new_engine(row_entries=entries, max_batch_size=rows, spare_entries=spare)
        return self._engine.in_order(requests)

    def new_engine(self, **sizes: Any) -> Engine:
        return Engine(self.policy, **sizes)


def try_policy(
    source: Policy | Decoder,
    rows: Mapping[int, Row] | Sequence[tuple[int, Row]],
    rewards: Mapping[str, Reward],
    sampling: Sampling,
    *,
    weights: Weights | Sequence[Weights] = None,
    gamma: PerPrompt = None,
    strength: PerPrompt = None,
    max_batch_size: int = DEFAULT_BATCH_SIZE,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    progress: bool = False,
) -> list[Trial]:
    """One reply per row. Rows come with their numbers in the data set, which errors cite."""
    decoder = source if isinstance(source, Decoder) else Decoder(source, max_batch_size)
    policy, items = decoder.policy, list(rows.items() if isinstance(rows, Mapping) else rows)
    requests = policy.requests(
        [row["prompt"] for _, row in items],
        dataclasses.replace(sampling, skip_special_tokens=False),  # rewards see all that was generated
        weights=weights,
        gamma=gamma,
        strength=strength,
        tools=[row.get(policy.config.tools_column or "") or None for _, row in items],
        chat_template_kwargs=[row.get("chat_template_kwargs") for _, row in items],
    )
    openings = [opened_thought(policy.vocabulary, request.prompt_ids) for request in requests]
    with progress_bar(show=progress) as bar:
        task, completions = bar.add_task("generate", total=len(requests), status=""), []
        for completion in decoder.in_order(requests):
            completions.append(completion)
            bar.advance(task)
    trials, state = [], trainer_state(policy.model.config.model_type)
    for start in range(0, len(items), SCORE_BATCH):
        part = slice(start, start + SCORE_BATCH)
        numbers, data = zip(*items[part], strict=True)
        texts, ids = [c.text for c in completions[part]], [c.token_ids for c in completions[part]]
        scores = score(
            rewards,
            data,
            texts,
            ids,
            row_numbers=numbers,
            timeout_s=timeout_s,
            openings=openings[part],
            trainer_state=state,
        )
        trials += [
            Trial(number, requests[start + i].prompt_ids, openings[start + i], completions[start + i], scores.of(i))
            for i, number in enumerate(numbers)
        ]
    return trials
