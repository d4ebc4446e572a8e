"""Thompson sampling over weights and γ. One batch tries many candidates, since every row has its own weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from math import comb

import numpy as np

from prism_infer import PolicyConfig, Preset, PrismError
from prism_train.display.estimates import Estimate
from prism_train.jobs.tuning.goal import Goal
from prism_train.jobs.tuning.surrogate import Surrogate

MAX_WEIGHTINGS = 130
HIGH_GAMMA = 0.3
ROUNDS = 6
ZOOM_ROUND, ZOOM = 3, 0.25
MIN_BUDGET = 32

# Given (row number, weighting) pairs, the rewards of one rollout each: [rollouts,N], with NaN for missing.
Roll = Callable[[Sequence[tuple[int, Preset]]], np.ndarray]


@dataclass(frozen=True)
class Outcome:
    """`estimated` [C,N] is the search's view of each candidate; `confirmed` is the winner on fresh prompts."""

    candidates: list[Preset]
    estimated: np.ndarray
    winner: int
    confirmed: Mapping[str, Estimate]
    meets_goal: bool
    rollouts: int

    @property
    def preset(self) -> Preset:
        return self.candidates[self.winner]


def make_candidates(config: PolicyConfig) -> list[Preset]:
    """An even lattice of weights, and equal ones, at each of three γ."""
    names, count = config.rewards, len(config.rewards)
    parts = max([n for n in range(1, 21) if comb(n + count - 1, n) <= MAX_WEIGHTINGS], default=1)
    lattice = [
        np.bincount(picks, minlength=count) / parts for picks in combinations_with_replacement(range(count), parts)
    ]
    shares = dict.fromkeys(tuple(point.round(4).tolist()) for point in (np.full(count, 1 / count), *lattice))
    gammas = sorted({0.0, config.gamma, HIGH_GAMMA}) if config.has_negative else [0.0]
    return [Preset(weights=dict(zip(names, point, strict=True)), gamma=gamma) for gamma in gammas for point in shares]


def _place(preset: Preset) -> tuple[float, ...]:
    return (*preset.weights.values(), preset.gamma)


def _zoom(candidates: list[Preset], centre: Preset) -> list[Preset]:
    """`candidates`, and then a copy of them shrunk towards `centre`, since an optimum lies between lattice points."""
    known = [_place(preset) for preset in candidates]
    shrunk = (ZOOM * np.array(known) + (1 - ZOOM) * np.array(_place(centre))).round(4)
    places = dict.fromkeys([*known, *map(tuple, shrunk.tolist())])
    return [Preset(weights=dict(zip(centre.weights, weights, strict=True)), gamma=gamma) for *weights, gamma in places]


def search(
    candidates: list[Preset], goal: Goal, roll: Roll, rows: Sequence[int], fresh: Sequence[int], budget: int, seed: int
) -> Outcome:
    """Spend `budget` rollouts in all: on `rows` to find a winner, then one on each of `fresh` to confirm it."""
    rng = np.random.default_rng(seed)
    order = np.resize(rng.permutation(rows), budget - len(fresh))
    tried, scores = np.empty(0, dtype=int), np.empty((0, len(goal.names)))

    def fit() -> list[Surrogate]:
        places = np.array([_place(preset) for preset in candidates])
        return [Surrogate(places, tried[has], values[has]) for values, has in _scored(goal, scores)]

    models: list[Surrogate] = []
    for done, numbers in enumerate(np.array_split(order, ROUNDS), 1):
        if models:
            picks = [goal.best(np.stack([model.draw(rng) for model in models], -1)) for _ in numbers]
        else:
            picks = np.resize(rng.permutation(len(candidates)), len(numbers)).tolist()
        rolled = roll([(int(number), candidates[pick]) for number, pick in zip(numbers, picks, strict=True)])
        tried, scores = np.concatenate([tried, picks]), np.concatenate([scores, rolled])
        models = fit()
        if done == ZOOM_ROUND:
            candidates = _zoom(candidates, candidates[goal.best(np.stack([model.mean for model in models], -1))])
            models = fit()

    estimated = np.stack([model.mean for model in models], -1)
    # A winner right at a requirement's edge would fail its confirmation half the time.
    margin = np.stack([np.hypot(model.std, model.noise / np.sqrt(len(fresh))) for model in models], -1)
    winner = goal.best(estimated, margin)
    rolled = roll([(number, candidates[winner]) for number in fresh])
    confirmed = {
        name: Estimate.of(values[has].tolist(), "rows")
        for name, (values, has) in zip(goal.names, _scored(goal, rolled), strict=True)
    }
    meets_goal = goal.shortfall(np.array([estimate.mean for estimate in confirmed.values()])) <= 1e-12
    return Outcome(candidates, estimated, winner, confirmed, bool(meets_goal), len(tried) + len(fresh))


def _scored(goal: Goal, scores: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    present = ~np.isnan(scores)
    for name, has in zip(goal.names, present.T, strict=True):
        if not has.any():
            raise PrismError(f"reward {name!r} gave None for every rollout; use prompts that it applies to")
    return list(zip(scores.T, present.T, strict=True))
