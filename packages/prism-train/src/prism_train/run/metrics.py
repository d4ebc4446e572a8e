"""What a run tells its user: statistics, sample completions and notices."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from torch import Tensor

from prism_core import group_advantages
from prism_infer import Completion
from prism_train.rollout.scoring import Scored

logger = logging.getLogger("prism")

Metrics = dict[str, float | None]

SILENT_STEPS = 5


def scored_metrics(scored: Scored, rewards: Sequence[str], monitors: Sequence[str]) -> Metrics:
    logged = {
        f"logged/{name}": fmean(value for part in scored.by_rank for value in part.metrics.get(name, []))
        for name in sorted({name for part in scored.by_rank for name in part.metrics})
    }
    logged |= {f"monitors/{name}": scored.values([name]).nanmean().item() for name in monitors}
    return {
        **_reward_metrics(rewards, scored.values(rewards)),
        **completion_metrics(scored.samples.completions),
        **{name: value if math.isfinite(value) else None for name, value in logged.items()},
    }


def _reward_metrics(names: Sequence[str], rewards: Tensor) -> Metrics:
    """Statistics of rewards [B,G,N] over the scores that exist; None where there are too few."""
    silent = (group_advantages(rewards) == 0).all(1).double().mean(0)
    metrics: Metrics = {}
    for index, name in enumerate(names):
        values = rewards[..., index]
        scored = values[~values.isnan()]
        metrics[f"rewards/{name}/mean"] = scored.mean().item() if len(scored) else None
        metrics[f"rewards/{name}/std"] = scored.std().item() if len(scored) > 1 else None
        metrics[f"rewards/{name}/frac_missing"] = 1 - len(scored) / values.numel()
        if rewards.shape[1] > 1:
            metrics[f"rewards/{name}/frac_zero_std"] = silent[index].item()
    return metrics


def completion_metrics(completions: Sequence[Completion]) -> Metrics:
    return {
        "completions/mean_length": sum(len(c.token_ids) for c in completions) / len(completions),
        "completions/clipped_ratio": sum(c.finish_reason == "length" for c in completions) / len(completions),
    }


def completion_rows(scored: Scored, branches: Sequence[str], step: int, most: int) -> list[dict[str, Any]]:
    """The first rank's first completions, for `completions.jsonl`."""
    samples, scores, rows = scored.samples, scored.by_rank[0], []
    for index in range(min(most, max(map(len, scores.values.values())))):
        b, g = divmod(index, len(samples.groups[0]))
        rows.append(
            {
                "step": step,
                "row": samples.numbers[b],
                "prompt": samples.prompts.row(samples.numbers[b])["prompt"],
                "coefficients": dict(zip(branches, samples.coefficients[b].tolist(), strict=True)),
                "completion": samples.groups[b][g].text,
                "finish_reason": samples.groups[b][g].finish_reason,
                "rewards": scores.of(index),
                "extra": {name: values[index] for name, values in scores.extras.items() if index < len(values)},
            }
        )
    return rows


def mean_metrics(updates: Sequence[Mapping[str, float]]) -> Metrics:
    return {name: sum(update[name] / len(updates) for update in updates) for name in updates[0]}


class SignalWatch:
    """Says so when a reward has been the same for all completions of every prompt, several steps running."""

    def __init__(self, names: Sequence[str], max_steps: int) -> None:
        self._names, self._patience = names, min(SILENT_STEPS, max_steps)
        self._streaks: Counter[str] = Counter()

    def observe(self, metrics: Metrics) -> None:
        for name in self._names:
            self._streaks[name] = self._streaks[name] + 1 if metrics[f"rewards/{name}/frac_zero_std"] == 1 else 0
            if self._streaks[name] == self._patience:
                cut_off = metrics["completions/clipped_ratio"] == 1
                logger.warning(
                    "Reward %r gives no signal: in the last %d steps it never differed within a group. %s",
                    name,
                    self._patience,
                    "Every completion hit max_completion_length; raise it."
                    if cut_off
                    else "It is saturated or out of reach; see completions.jsonl, and consider warm_start_steps.",
                )


def status_line(metrics: Mapping[str, float | None]) -> str:
    means = {
        name.removeprefix("rewards/").removesuffix("/mean"): value
        for name, value in metrics.items()
        if name.startswith("rewards/") and name.endswith("/mean") and value is not None
    }
    return "  ".join(f"{name} {value:.3f}" for name, value in (means or {"loss": metrics["loss"] or 0}).items())
