"""A number in the report: its value for each seed, and the cells that it comes from."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from prism_bench.harness.cells import Cell
from prism_bench.harness.store import Store
from prism_train.internal import Estimate

Grid = Mapping[int, Sequence[Cell]]  # by seed
Results = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Measured:
    """Args:
    missing: why there is no value: "failed", "not run" or "no value".
    row_error, rows: where there is only one run, the standard error over its test rows, and their number.
    """

    by_seed: Mapping[int, float] = field(default_factory=dict)
    cells: Sequence[Cell] = ()
    missing: str | None = None
    row_error: float | None = None
    rows: int = 0

    @property
    def mean(self) -> float:
        return math.nan if self.missing else fmean(self.by_seed.values())

    @property
    def value(self) -> Estimate | str:
        if self.missing:
            return self.missing
        if self.row_error is not None:
            return Estimate.of_rows(self.mean, self.row_error, self.rows)
        return Estimate.of(list(self.by_seed.values()), "seeds")

    @property
    def side(self) -> int:
        """1 or −1 if its whole interval is on that side of 0, and otherwise 0."""
        value = self.value
        if isinstance(value, str) or value.half_width is None or abs(value.mean) <= value.half_width:
            return 0
        return 1 if value.mean > 0 else -1

    def __sub__(self, other: "Measured") -> "Measured":
        """Seed by seed, on the seeds that both have. Of two single runs, the rows' errors count as independent."""
        cells = [*self.cells, *other.cells]
        if missing := self.missing or other.missing:
            return Measured(cells=cells, missing=missing)
        by_seed = {seed: value - other.by_seed[seed] for seed, value in self.by_seed.items() if seed in other.by_seed}
        if self.row_error is None or other.row_error is None:
            return Measured(by_seed, cells)
        error = math.hypot(self.row_error, other.row_error)
        return Measured(by_seed, cells, row_error=error, rows=min(self.rows, other.rows))

    def percent_of(self, whole: "Measured") -> "Measured":
        """The ratio of the two means. Each seed gets its first-order share of that, which gives the interval."""
        cells = [*self.cells, *whole.cells]
        if missing := self.missing or whole.missing or ("no value" if whole.mean <= 0 else None):
            return Measured(cells=cells, missing=missing)
        ratio = self.mean / whole.mean
        errors = {seed: (value - ratio * whole.by_seed[seed]) / whole.mean for seed, value in self.by_seed.items()}
        return Measured({seed: 100 * (ratio + error) for seed, error in errors.items()}, cells)

    def __str__(self) -> str:
        return str(self.value)


def over_seeds(store: Store, grid: Grid, value: Callable[[int, Results], float]) -> Measured:
    """`value` is a function of a seed and its cells' results."""
    cells = [cell for row in grid.values() for cell in row]
    if any(store.result(cell) is None for cell in cells):
        return Measured(cells=cells, missing="failed" if any(map(store.failure, cells)) else "not run")
    try:
        by_seed = {seed: value(seed, [store.result(cell) or {} for cell in row]) for seed, row in grid.items()}
    except KeyError:  # a metric that no row had
        return Measured(cells=cells, missing="no value")
    return Measured(by_seed, cells)


def metric(store: Store, grid: Grid, name: str) -> Measured:
    """The mean over each seed's cells."""
    figure = over_seeds(store, grid, lambda _, results: fmean(result["metrics"][name][0] for result in results))
    distinct = {tuple(cell.name for cell in row): row for row in grid.values()}  # a greedy base model has one
    if len(distinct) > 1 or figure.missing:
        return figure
    results = [store.result(cell) or {} for row in distinct.values() for cell in row]
    error = math.hypot(*(result["metrics"][name][1] or 0 for result in results)) / len(results)
    return Measured(figure.by_seed, figure.cells, row_error=error, rows=sum(result["n"] for result in results))


def utility(store: Store, grid: Grid, weightings: Sequence[Mapping[str, float]]) -> Measured:
    """The mean of w·r, where each seed has a cell for each weighting."""

    def value(_: int, results: Results) -> float:
        return fmean(
            sum(weight * result["metrics"][f"rewards/{name}"][0] for name, weight in weights.items() if weight)
            for weights, result in zip(weightings, results, strict=True)
        )

    return over_seeds(store, grid, value)
