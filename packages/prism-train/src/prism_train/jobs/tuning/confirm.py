"""Judging a weighting by rollouts that the search never saw."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from prism_train.display.estimates import Estimate
from prism_train.jobs.tuning.goal import Goal


@dataclass(frozen=True)
class Confirmation:
    """`scores` [prompts,N] has one rollout of each prompt, with NaN for missing. No reward is missing from all."""

    goal: Goal
    scores: np.ndarray

    @property
    def estimates(self) -> dict[str, Estimate]:
        return {
            name: Estimate.of(_present(values), "rows")
            for name, values in zip(self.goal.names, self.scores.T, strict=True)
        }

    @property
    def meets_goal(self) -> bool:
        """Whether each requirement's whole 95% interval is on the right side of its bound."""
        for need in self.goal.requirements:
            low, high = _interval(_present(self.scores[:, need.index]))
            if not need.sign * ((low if need.sign > 0 else high) - need.bound) >= -1e-12:
                return False
        return True

    def gain_over(self, other: "Confirmation") -> Estimate | None:
        """In what is maximised, prompt by prompt. A reward that a prompt lacks gains nothing there."""
        gaps = self.scores - other.scores
        gains = _present(self.goal.value(gaps if self.goal.maximize else np.nan_to_num(gaps)))
        return Estimate.of(gains, "rows") if gains else None


def _present(values: np.ndarray) -> list[float]:
    return list(values[~np.isnan(values)].tolist())


def _interval(values: list[float]) -> tuple[float, float]:
    """Wilson's for a pass-or-fail reward, since ten passes out of ten do not show that it never fails."""
    if set(values) <= {0, 1}:
        low, high = stats.binomtest(int(sum(values)), len(values)).proportion_ci(method="wilson")
        return float(low), float(high)
    estimate = Estimate.of(values, "rows")
    width = np.inf if estimate.half_width is None else estimate.half_width
    return estimate.mean - width, estimate.mean + width
