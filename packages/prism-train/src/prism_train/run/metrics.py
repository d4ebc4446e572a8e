"""What a run tells its user: statistics and sample completions."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from torch import Tensor

from prism_core import group_advantages
from prism_infer import Completion
from prism_train.rollout.scoring import Scored

Metrics = dict[str, float | None]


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


def default_weight_metrics(scored: Scored, rewards: Sequence[str], default: Sequence[float]) -> Metrics:
    """Each reward's mean over the groups that were sampled at the `default` coefficients."""
    coefficients = scored.samples.coefficients
    values = scored.values(rewards)[coefficients.isclose(coefficients.new_tensor(default)).all(1)]
    return {f"rewards/{name}/mean_at_default": _mean(values[..., index]) for index, name in enumerate(rewards)}


def steering_metrics(name: str, at_its_end: Scored, at_default: Scored) -> Metrics:
    """A reward with all the weight on it, and what that gains over the default weights on the same prompts."""
    own = at_its_end.values([name])
    return {f"steering/{name}/mean": _mean(own), f"steering/{name}/gain": _mean(own - at_default.values([name]))}


def _mean(values: Tensor) -> float | None:
    return None if values.isnan().all() else values.nanmean().item()


def completion_rows(scored: Scored, mixed: Sequence[str], step: int, most: int) -> list[dict[str, Any]]:
    """The first rank's first completions, for `completions.jsonl`."""
    samples, scores, rows = scored.samples, scored.by_rank[0], []
    for index in range(min(most, max(map(len, scores.values.values())))):
        b, g = divmod(index, len(samples.groups[0]))
        rows.append(
            {
                "step": step,
                "row": samples.numbers[b],
                "prompt": samples.prompts.row(samples.numbers[b])["prompt"],
                "coefficients": dict(zip(mixed, samples.coefficients[b].tolist(), strict=True)),
                "completion": samples.groups[b][g].text,
                "finish_reason": samples.groups[b][g].finish_reason,
                "rewards": scores.of(index),
                "extra": {name: values[index] for name, values in scores.extras.items() if index < len(values)},
            }
        )
    return rows


def mean_metrics(updates: Sequence[Mapping[str, float]]) -> Metrics:
    return {name: sum(update[name] / len(updates) for update in updates) for name in updates[0]}


def status_line(metrics: Mapping[str, float | None]) -> str:
    """Each reward's mean, and what it gained at its own end of the weights when last evaluated."""
    parts = []
    for key, mean in metrics.items():
        if key.startswith("rewards/") and key.endswith("/mean") and mean is not None:
            name = key.removeprefix("rewards/").removesuffix("/mean")
            gain = metrics.get(f"eval/steering/{name}/gain")
            parts.append(f"{name} {mean:.3f}" + ("" if gain is None else f" (steered {gain:+.3f})"))
    return "  ".join(parts) or f"loss {metrics['loss']:.3f}"
