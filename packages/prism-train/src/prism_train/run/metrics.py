"""What a run tells its user: statistics, notices and the progress bar."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor

from prism_core import group_advantages
from prism_infer import Completion

logger = logging.getLogger("prism")

Metrics = dict[str, float | None]

SILENT_STEPS = 5


def reward_metrics(names: Sequence[str], rewards: Tensor) -> Metrics:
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


def progress_bar(*, show: bool) -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        speed_estimate_period=math.inf,
        disable=not show,
    )


def status_line(metrics: Mapping[str, float | None]) -> str:
    means = {
        name.removeprefix("rewards/").removesuffix("/mean"): value
        for name, value in metrics.items()
        if name.startswith("rewards/") and name.endswith("/mean") and value is not None
    }
    return "  ".join(f"{name} {value:.3f}" for name, value in (means or {"loss": metrics["loss"] or 0}).items())
