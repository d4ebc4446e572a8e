"""Calling rewards as TRL does, and naming the reward and the row when one fails."""

import math
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from prism_rewards.convention import Reward, RewardError
from prism_rewards.deadline import Overdue, call_within

DEFAULT_TIMEOUT_S = 600.0
_LARGEST = 1e15  # its square must fit in float32


@dataclass
class Scores:
    """`values` has a list per reward, with None for missing. The rest is what rewards logged."""

    values: dict[str, list[float | None]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def of(self, index: int) -> dict[str, float | None]:
        return {name: values[index] for name, values in self.values.items()}


def score(
    rewards: Mapping[str, Reward],
    rows: Sequence[Mapping[str, Any]],
    texts: Sequence[str],
    token_ids: Sequence[Sequence[int]],
    *,
    row_numbers: Sequence[int],
    timeout_s: float = DEFAULT_TIMEOUT_S,
    trainer_state: Any = None,
) -> Scores:
    """Score one completion per data row. Each row has `prompt`; its other columns are passed on by name."""
    scores = Scores()
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    columns["prompts"] = columns.pop("prompt")
    columns["completion_ids"] = [list(ids) for ids in token_ids]
    columns["completions"] = [
        text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
        for prompt, text in zip(columns["prompts"], texts, strict=True)
    ]
    context = {
        "trainer_state": trainer_state or SimpleNamespace(global_step=0, max_steps=1, epoch=0.0),
        "log_metric": lambda name, value: scores.metrics.setdefault(name, []).append(float(value)),
        "log_extra": lambda name, values: scores.extras.__setitem__(name, list(values)),
    }
    for name, reward in rewards.items():
        try:
            returned = call_within(timeout_s, reward, {**columns, **context})
        except (Exception, Overdue) as error:
            culprits = _find_culprit(reward, columns, context, row_numbers, timeout_s, type(error))
            raise RewardError(f"reward {name!r} failed on {_rows(culprits)}: {_cause(error, timeout_s)}") from error
        returned = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(returned, list | tuple) or len(returned) != len(rows):
            raise RewardError(
                f"reward {name!r} returned {returned!r:.80} on {_rows(row_numbers)}; "
                f"it must return a list of {len(rows)} scores, one per completion"
            )
        scores.values[name] = [_number(value, name, row) for value, row in zip(returned, row_numbers, strict=True)]
    return scores


def _number(value: Any, name: str, row: int) -> float | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, int | float) and abs(value) <= _LARGEST:
        return float(value)
    raise RewardError(
        f"reward {name!r} returned {value!r:.80} on row {row}; a score is None or a number within ±{_LARGEST:g}"
    )


def _find_culprit(
    reward: Reward,
    columns: Mapping[str, list[Any]],
    context: Mapping[str, Any],
    row_numbers: Sequence[int],
    timeout_s: float,
    kind: type[BaseException],
) -> Sequence[int]:
    """Repeat a failed batch one completion at a time. If none fails alone, the whole batch is to blame."""
    give_up = time.monotonic() + timeout_s
    for index, row in enumerate(row_numbers):
        if time.monotonic() > give_up:
            break
        try:
            call_within(timeout_s, reward, {**{name: [values[index]] for name, values in columns.items()}, **context})
        except (Exception, Overdue) as error:
            if type(error) is kind:
                return [row]
    return row_numbers


def _rows(numbers: Sequence[int]) -> str:
    distinct = sorted(set(numbers))
    listed = ", ".join(map(str, distinct[:16])) + (", ..." if len(distinct) > 16 else "")
    return f"rows {listed}" if len(distinct) > 1 else f"row {listed}"


def _cause(error: BaseException, timeout_s: float) -> str:
    if isinstance(error, Overdue):
        return f"no answer within {timeout_s:g} s; fix the hang or raise reward_timeout_s"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if isinstance(error, RewardError) or frame.name == call_within.__name__:
        return str(error)
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
