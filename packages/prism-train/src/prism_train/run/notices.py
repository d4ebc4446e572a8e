"""What a run says when its rewards show that training is going wrong."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, variance

from prism_train.run.metrics import Metrics

logger = logging.getLogger("prism")

SILENT_STEPS = 5
DRIFT_STEPS = 10
DRIFT_ERRORS = 4.5  # standard errors; it is this many because every step is another chance of a false alarm
DRIFT_SPREADS = 0.2  # of the reward's standard deviation at the start, below which a certain fall is not worth a word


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


class DriftWatch:
    """Says so, once, when a reward at the default weights has fallen clearly below its first steps.

    Args:
        rule: `TrainConfig.rule`, which decides the advice.
        earlier: the metrics of the steps before this process took over.
    """

    def __init__(self, names: Sequence[str], rule: str, earlier: Sequence[Metrics]) -> None:
        self._means: dict[str, list[float]] = {name: [] for name in names}
        self._spreads: dict[str, float] = {}
        self._advice = (
            "Where rewards are directly opposed, PRISM can drift to one side. Try update: frontier, a KL term (beta), "
            "or an earlier checkpoint."
            if rule == "branch"
            else "Another reward may be winning. Try more weight on this one in reward_weights, or a KL term (beta)."
        )
        for metrics in earlier:
            self._record(metrics)

    def observe(self, metrics: Metrics) -> None:
        self._record(metrics)
        for name, means in list(self._means.items()):
            if len(means) < 2 * DRIFT_STEPS:
                continue
            first, last = means[:DRIFT_STEPS], means[-DRIFT_STEPS:]
            error = math.sqrt((variance(first) + variance(last)) / DRIFT_STEPS)
            if fmean(first) - fmean(last) > max(DRIFT_ERRORS * error, DRIFT_SPREADS * self._spreads[name]):
                message = "Reward %r has fallen from %.3g at the start to %.3g, at the default weights. %s"
                logger.warning(message, name, fmean(first), fmean(last), self._advice)
                del self._means[name]

    def _record(self, metrics: Metrics) -> None:
        for name, means in self._means.items():
            if (mean := metrics.get(f"rewards/{name}/mean_at_default")) is not None:
                means.append(mean)
                self._spreads.setdefault(name, metrics.get(f"rewards/{name}/std") or 0)
