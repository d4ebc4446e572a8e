"""Calling rewards as TRL does, and naming the reward and the row when one fails."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from prism_rewards.attempts import Batch, name_rows
from prism_rewards.convention import Completion, Reward, RewardError, content_text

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
    openings: Sequence[str] | None = None,
) -> Scores:
    """Score one completion per data row. Each row has `prompt`; its other columns are passed on by name.

    Args:
        openings: what each rendered prompt wrote of the reply, such as `<think>`; rewards get it as `reply_openings`.
    """
    turns = [_whole_turn(row["prompt"], text) for row, text in zip(rows, texts, strict=True)]
    columns = {name: [row[name] for row in rows] for name in rows[0] if name != "prompt"}
    columns["prompts"], columns["completions"] = map(list, zip(*turns, strict=True))
    columns["completion_ids"] = [list(ids) for ids in token_ids]
    if openings is not None:  # a prefill is in its completion already
        pairs = zip(rows, openings, strict=True)
        columns["reply_openings"] = ["" if _is_prefilled(row["prompt"]) else opening for row, opening in pairs]
    state = trainer_state or SimpleNamespace(global_step=0, max_steps=1, epoch=0.0)
    scores, batch = Scores(), Batch(columns, row_numbers, state, timeout_s)
    for name, reward in rewards.items():
        answer = batch.ask(name, reward)
        for metric, value in answer.metrics:
            scores.metrics.setdefault(metric, []).append(value)
        scores.extras |= answer.extras
        returned = answer.returned.tolist() if hasattr(answer.returned, "tolist") else answer.returned
        if not isinstance(returned, list | tuple) or len(returned) != len(rows):
            raise RewardError(
                f"reward {name!r} returned {returned!r:.80} on {name_rows(row_numbers)}; "
                f"it must return a list of {len(rows)} scores, one per completion"
            )
        scores.values[name] = [_number(value, name, row) for value, row in zip(returned, row_numbers, strict=True)]
    return scores


def _is_prefilled(prompt: Any) -> bool:
    return not isinstance(prompt, str) and prompt[-1]["role"] == "assistant"


def _whole_turn(prompt: Any, text: str) -> tuple[Any, Completion]:
    """The prompt and its reply, as a reward gets them. A last message from the assistant begins the reply."""
    if isinstance(prompt, str):
        return prompt, text
    if _is_prefilled(prompt):
        prompt, text = prompt[:-1], content_text(prompt[-1]) + text
    return prompt, [{"role": "assistant", "content": text}]


def _number(value: Any, name: str, row: int) -> float | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, int | float) and abs(value) <= _LARGEST:
        return float(value)
    raise RewardError(
        f"reward {name!r} returned {value!r:.80} on row {row}; a score is None or a number within ±{_LARGEST:g}"
    )
