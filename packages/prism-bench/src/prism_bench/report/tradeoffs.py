"""Not in the paper: every row over many weightings, against policies that are retrained at each."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from prism_bench.harness.measured import Grid, Measured, Results, metric, over_seeds, utility
from prism_bench.harness.methods import BASE, METHODS, SINGLE
from prism_bench.harness.steering import Steering
from prism_bench.harness.study import Study
from prism_bench.harness.weightings import in_words
from prism_bench.report.document import Section
from prism_bench.report.findings import COST_HEADER, Findings, against, cost, sentence
from prism_bench.report.front import depth, hypervolume

_NOTE = (
    "Not in the paper. Utility is the mean of w·r over the weightings; a policy that cannot be steered stands at all "
    "of them. Gain is the utility over the base model's, as a percentage of the best retrained row's. Inside front is "
    "what some mix of the same seed's points gains on every reward at once, so 0 is best. Every run has the same "
    "budget, and a row pays for all of its runs and any calibration."
)


class _Front:
    """Every point that a task's rows have reached, seed by seed."""

    def __init__(self, steering: Steering) -> None:
        self._store, self._names = steering.study.store, steering.names
        self._known: dict[int, np.ndarray] = {}
        for seed in steering.seeds:
            cells = {cell.name: cell for entry in steering.entries.values() for cell in entry.points[seed]}
            results = [result for result in map(self._store.result, cells.values()) if result]
            self._known[seed] = self._points(
                [r for r in results if all(f"rewards/{n}" in r["metrics"] for n in self._names)]
            )
        self.corner = np.concatenate(list(self._known.values())).min(0, initial=0)

    def depth(self, grid: Grid) -> Measured:
        def mean_depth(seed: int, results: Results) -> float:
            return fmean(depth(point, self._known[seed]) for point in self._points(results))

        return over_seeds(self._store, grid, mean_depth)

    def volume(self, grid: Grid) -> Measured:
        return over_seeds(self._store, grid, lambda _, results: hypervolume(self._points(results), self.corner))

    def _points(self, results: Results) -> np.ndarray:
        rows = [[result["metrics"][f"rewards/{name}"][0] for name in self._names] for result in results]
        return np.array(rows).reshape(-1, len(self._names))


def _rewards(steering: Steering, grid: Grid) -> dict[str, Measured]:
    return {name: metric(steering.study.store, grid, f"rewards/{name}") for name in steering.names}


def _single_rewards(steering: Steering) -> Findings:
    """Whether the task has a trade-off at all."""
    base = _rewards(steering, steering.entries[BASE].at(0))
    changes = {
        trained: {name: own - base[name] for name, own in _rewards(steering, steering.single(trained)).items()}
        for trained in steering.names
    }
    named = {f"{name} trained on {trained}": own for trained, row in changes.items() for name, own in row.items()}
    return Findings(
        f"{steering.task}: what training on one reward changes",
        ["Trained on", *steering.names],
        [[trained, *row.values()] for trained, row in changes.items()],
        sentence("The reward", "the base model's", named),
    )


def _over_weightings(steering: Steering, front: _Front) -> Findings:
    store, entries = steering.study.store, {entry.method.title: entry for entry in steering.entries.values()}
    utilities = {title: utility(store, entry.points, steering.weightings) for title, entry in entries.items()}
    gains = {title: own - utilities[METHODS[BASE].title] for title, own in utilities.items()}
    retrained = [title for title, entry in entries.items() if entry.method.steering == "retrained"]
    reference = max(retrained, key=lambda title: np.nan_to_num(utilities[title].mean, nan=-np.inf), default=None)
    anchor = next(title for title in (METHODS["blend"].title, reference, METHODS[BASE].title) if title in entries)
    differences = against(anchor, utilities)
    rows = [
        [
            title,
            utilities[title],
            differences.get(title, ""),
            "" if reference is None or entry.method.trained == BASE else gains[title].percent_of(gains[reference]),
            front.volume(entry.points),
            front.depth(entry.points),
            *([""] * 2 if entry.method.trained == BASE else cost(store, entry.paid)),
        ]
        for title, entry in entries.items()
    ]
    corner = ", ".join(f"{value:.3g}" for value in front.corner)
    return Findings(
        f"{steering.task}: {' : '.join(steering.names)} at {', '.join(map(in_words, steering.weightings))}. "
        f"Hypervolume is above ({corner}). Seeds: {', '.join(map(str, steering.seeds))}",
        ["Method", "Utility", f"Utility − {anchor}'s", "Gain %", "Hypervolume", "Inside front", *COST_HEADER],
        rows,
        sentence("Utility", f"{anchor}'s", differences),
    )


def standing(differences: Sequence[Measured]) -> str:
    """From a row's rewards minus another's. To dominate is to be no lower on any, and higher beyond noise on one."""
    if missing := next((own.missing for own in differences if own.missing), None):
        return missing
    sides, means = {own.side for own in differences}, [own.mean for own in differences]
    if sides == {0}:
        return "within noise"
    if 1 in sides and min(means) >= 0:
        return "dominates"
    return "dominated" if -1 in sides and max(means) <= 0 else "trades off"


def _at_equal_weights(steering: Steering, front: _Front) -> Findings:
    """Calibrating and retraining change nothing there, so those rows are left out."""
    middle = steering.index_of(steering.names)
    grids = {
        entry.method.title: entry.at(middle)
        for entry in steering.entries.values()
        if entry.method.is_own_run or entry.method.trained == SINGLE
    }
    anchor = next(title for title in (METHODS["gdpo"].title, METHODS[BASE].title) if title in grids)
    rewards = {title: _rewards(steering, grid) for title, grid in grids.items()}
    depths = {title: front.depth(grid) for title, grid in grids.items()}
    differences = against(anchor, depths)
    rows: list[list[Any]] = [
        [
            title,
            *own.values(),
            "" if title == anchor else standing([own[name] - rewards[anchor][name] for name in own]),
            depths[title],
            differences.get(title, ""),
        ]
        for title, own in rewards.items()
    ]
    return Findings(
        f"{steering.task}: at equal weights",
        ["Method", *steering.names, f"Against {anchor}", "Inside front", f"Inside front − {anchor}'s"],
        rows,
        sentence("The distance inside the front", f"{anchor}'s", differences),
    )


def steering(study: Study) -> Section:
    tables = []
    for task in study.profile.steered_tasks:
        own = Steering(study, task)
        front = _Front(own)
        if any(METHODS[key].trained == SINGLE or METHODS[key].steering == "retrained" for key in own.entries):
            tables.append(_single_rewards(own))
        tables += [_over_weightings(own, front), _at_equal_weights(own, front)]
    return Section("Steering: one run against many", _NOTE, tables)
