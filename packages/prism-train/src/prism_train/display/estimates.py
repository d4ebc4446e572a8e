"""Means with 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy import stats


def standard_error(values: Sequence[float]) -> float | None:
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def _half_width(error: float | None, count: int) -> float | None:
    return None if error is None or count < 2 else float(stats.t.ppf(0.975, count - 1)) * error


@dataclass(frozen=True)
class Estimate:
    """`over` says what the interval spans: "seeds" (Student's t), or the "rows" of a single run."""

    mean: float
    half_width: float | None
    over: str
    count: int

    @classmethod
    def of(cls, values: Sequence[float], over: str) -> "Estimate":
        return cls(fmean(values), _half_width(standard_error(values), len(values)), over, len(values))

    @classmethod
    def of_rows(cls, mean: float, error: float | None, count: int) -> "Estimate":
        return cls(mean, _half_width(error, count), "rows", count)

    @property
    def above_zero(self) -> bool:
        """Whether the whole interval is."""
        return self.half_width is not None and self.mean > self.half_width

    def __str__(self) -> str:
        digits = 1 if max(abs(self.mean), self.half_width or 0) >= 10 else 2 if abs(self.mean) >= 1 else 3
        return f"{self.mean:.{digits}f}" + ("" if self.half_width is None else f" ± {self.half_width:.{digits}f}")
