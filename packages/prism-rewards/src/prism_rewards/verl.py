"""verl's per-sample `compute_score` as a batch reward."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from prism_rewards.convention import Completion, Reward, completion_text, ground_truths


def from_verl(compute_score: Callable[..., Any], *, key: str = "score", **reward_kwargs: Any) -> Reward:
    """Wrap a sync or async `compute_score`. If it returns a dict, `key` picks the entry, as `gdpo_reward_keys` does."""

    def call_each(completions: Sequence[Completion], columns: Mapping[str, Any]) -> list[Any]:
        absent = [None] * len(completions)
        sources, extras = columns.get("data_source", absent), columns.get("extra_info", absent)
        return [
            compute_score(
                data_source=source,
                solution_str=completion_text(completion),
                ground_truth=gold,
                extra_info=extra or {},
                **reward_kwargs,
            )
            for completion, source, gold, extra in zip(
                completions, sources, ground_truths(columns), extras, strict=True
            )
        ]

    def pick(results: Sequence[Any]) -> list[Any]:
        return [result[key] if isinstance(result, Mapping) else result for result in results]

    def sync_reward(completions: Sequence[Completion], **columns: Any) -> list[Any]:
        return pick(call_each(completions, columns))

    async def async_reward(completions: Sequence[Completion], **columns: Any) -> list[Any]:
        return pick(await asyncio.gather(*call_each(completions, columns)))

    reward: Reward = async_reward if inspect.iscoroutinefunction(compute_score) else sync_reward
    reward.__name__ = getattr(compute_score, "__name__", "verl") if key == "score" else key
    return reward
