"""verl's per-sample `compute_score` as a batch reward."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from prism_rewards.convention import Completion, Reward, RewardError, completion_text, ground_truths

Scorer = Callable[..., Any]


@dataclass
class _Answered:
    """A scorer's latest batch, from which each of its keys may be read once."""

    asked: str
    results: Sequence[Any]
    keys: set[str]


_LATEST: WeakKeyDictionary[Scorer, _Answered] = WeakKeyDictionary()


class _Batch:
    """One reward's use of a scorer. `calls` has the arguments for each completion, of those that the scorer takes."""

    def __init__(
        self,
        scorer: Scorer,
        key: str,
        completions: Sequence[Completion],
        columns: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        self._scorer, self._key, absent = scorer, key, [None] * len(completions)
        parameters = inspect.signature(scorer).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        golds = ground_truths(columns) if takes_all or "ground_truth" in parameters else absent
        # verl's GDPO manager adds this name, in which its scorer looks for the model's family.
        run = {"experiment_name": getattr(columns.get("trainer_state"), "experiment_name", "")}
        rows = zip(
            completions, columns.get("data_source", absent), golds, columns.get("extra_info", absent), strict=True
        )
        own = {name: value for name, value in options.items() if name != "extra_info"}
        self.calls = []
        for completion, source, gold, extra in rows:
            given = {"data_source": source, "solution_str": completion_text(completion), "ground_truth": gold}
            given["extra_info"] = {**run, **(extra or {}), **options.get("extra_info", {})}
            self.calls.append({name: value for name, value in given.items() if takes_all or name in parameters} | own)
        self._asked = repr(self.calls)  # now, since the scorer may edit them

    def shared(self) -> Sequence[Any] | None:
        """What another key's reward has just been answered. A key that asks again gets new calls."""
        with suppress(TypeError):  # a scorer that cannot be a weak key
            if (latest := _LATEST.get(self._scorer)) and latest.asked == self._asked and self._key not in latest.keys:
                return latest.results
        return None

    def pick(self, results: Sequence[Any]) -> list[Any]:
        with suppress(TypeError):
            if results is not self.shared():
                _LATEST[self._scorer] = _Answered(self._asked, results, set())
            _LATEST[self._scorer].keys.add(self._key)
        if lacking := [result for result in results if isinstance(result, Mapping) and self._key not in result]:
            raise RewardError(
                f"its scorer returned no {self._key!r}; set key to one of {', '.join(map(str, lacking[0]))}"
            )
        return [result[self._key] if isinstance(result, Mapping) else result for result in results]


def from_verl(compute_score: Scorer, *, key: str = "score", **reward_kwargs: Any) -> Reward:
    """Wrap a sync or async `compute_score`. If it returns a dict, `key` picks the entry, as `gdpo_reward_keys` does.

    Rewards that take different keys of one scorer share its calls. An `extra_info` here is added to each row's own.
    """

    def sync_reward(completions: Sequence[Completion], **columns: Any) -> list[Any]:
        batch = _Batch(compute_score, key, completions, columns, reward_kwargs)
        return batch.pick(batch.shared() or [compute_score(**call) for call in batch.calls])

    async def async_reward(completions: Sequence[Completion], **columns: Any) -> list[Any]:
        batch = _Batch(compute_score, key, completions, columns, reward_kwargs)
        return batch.pick(batch.shared() or await asyncio.gather(*(compute_score(**call) for call in batch.calls)))

    reward: Reward = async_reward if inspect.iscoroutinefunction(compute_score) else sync_reward
    reward.__name__ = getattr(compute_score, "__name__", "verl") if key == "score" else key
    return reward
