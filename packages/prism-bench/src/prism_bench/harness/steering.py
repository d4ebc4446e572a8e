"""How each row answers a task's weightings, and what it paid for that."""

from collections.abc import Sequence
from dataclasses import dataclass

from prism_bench.harness.cells import Cell
from prism_bench.harness.measured import Grid
from prism_bench.harness.methods import BASE, METHODS, SINGLE, Method
from prism_bench.harness.study import Study
from prism_bench.harness.tasks import Variant
from prism_bench.harness.weightings import Weighting, shared_by, weightings_of


@dataclass(frozen=True)
class Entry:
    """For each seed, `points` has an evaluation at each weighting, and `paid` the runs and calibrations behind them."""

    method: Method
    points: Grid
    paid: Grid

    def at(self, index: int) -> Grid:
        return {seed: [row[index]] for seed, row in self.points.items()}


class Steering:
    """The rows of one task, on its last recipe and its first test set. The base model is always among them."""

    def __init__(self, study: Study, task: str) -> None:
        self.study, self.task, self._recipe = study, task, study.last_recipe(task)
        self.seeds = study.seeds(task)[: study.task(task).steering_seeds]
        self.names = study.steered_rewards(task, self._recipe)
        self.weightings = weightings_of(self.names)
        self._test = next(iter(study.task(task).tests.values()))
        self.entries = {key: self._entry(METHODS[key]) for key in METHODS if key in (BASE, *study.methods(task))}

    def index_of(self, chosen: Sequence[str]) -> int:
        """Of the weighting that those rewards share."""
        return self.weightings.index(shared_by(chosen, self.names))

    def single(self, name: str) -> Grid:
        """The run on that reward alone."""
        variant = self._trained_at(SINGLE, shared_by([name], self.names))
        return {seed: [self.study.test(variant, seed, self._test)] for seed in self.seeds}

    def _entry(self, method: Method) -> Entry:
        study, points, paid = self.study, {}, {}
        for seed in self.seeds:
            points[seed] = [self._point(method, weights, seed) for weights in self.weightings]
            runs = {run.name: run for cell in points[seed] for run in cell.needs if run.kind == "train"}
            paid[seed] = list(runs.values())
            if method.steering == "calibrated":
                paid[seed].append(study.calibration(self._plain(method), seed))
        return Entry(method, points, paid)

    def _point(self, method: Method, weights: Weighting, seed: int) -> Cell:
        study, plain = self.study, self._plain(method)
        if method.steering == "fixed":
            return study.test(plain, seed, self._test)
        if method.steering == "retrained" or (method.trained == SINGLE and max(weights.values()) == 1):
            return study.test(self._trained_at(method.trained, weights), seed, self._test)
        if method.trained == SINGLE:
            ends = {name: self._trained_at(SINGLE, shared_by([name], self.names)) for name in self.names}
            shares = {study.run(ends[name], seed): weight for name, weight in weights.items() if weight}
            return study.test(plain, seed, self._test, mixing=(method.steering, shares))
        given, strength = None if study.is_default(self.task, self._recipe, weights) else weights, None
        if method.steering == "calibrated" and given:
            calibration = study.calibration(plain, seed)
            if (found := study.store.result(calibration)) is None:
                return calibration  # which has no result either, so the row says "not run" or "failed"
            strength = None if found["strength"] == 1 else found["strength"]
        return study.test(plain, seed, self._test, weights=given, strength=strength)

    def _plain(self, method: Method) -> Variant:
        return Variant(self.task, self._recipe, method.trained)

    def _trained_at(self, method: str, weights: Weighting) -> Variant:
        return self.study.trained_at(self.task, self._recipe, method, weights)
