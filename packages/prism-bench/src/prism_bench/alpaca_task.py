"""What the benchmark's task on Alpaca needs besides its two reward models: a brevity reward, and a check for echoes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from prism_bench.evaluation import mean_reward
from prism_rewards import bounded, completion_text
from prism_rewards.internal import Completion

MIN_WORDS = 4
BEST_TOKENS, WORST_TOKENS = 10, 32


@bounded((0, 1))
def brief(completions: Sequence[Completion], completion_ids: Sequence[Sequence[int]], **columns: Any) -> list[float]:
    """1 for up to 10 tokens, falling to 0 at 32. A fragment of under four words gets 0."""

    def score(completion: Completion, ids: Sequence[int]) -> float:
        if len(_words(completion_text(completion))) < MIN_WORDS:
            return 0.0
        return min(1.0, max(0.0, (WORST_TOKENS - len(ids)) / (WORST_TOKENS - BEST_TOKENS)))

    return [score(*pair) for pair in zip(completions, completion_ids, strict=True)]


def measure(row: Mapping[str, Any], text: str, rewards: Mapping[str, float | None]) -> dict[str, float | None]:
    """Echo % is the share of the reply's words that the prompt has too. A passage ranker pays for those."""
    asked, said = set(_words(row["prompt"][-1]["content"])), _words(text)
    echo = 100 * sum(word in asked for word in said) / len(said) if said else None
    return mean_reward(row, text, rewards) | {"Echo %": echo}


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
