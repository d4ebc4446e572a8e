"""Thompson sampling over weights, γ and strength. A batch tries many candidates, as each row has its own weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from prism_infer import Preset, PrismError
from prism_train.display.estimates import Estimate
from prism_train.jobs.tuning.goal import Goal
from prism_train.jobs.tuning.space import Space
from prism_train.jobs.tuning.surrogate import Surrogate

ROUNDS = 6
ZOOM_ROUND = 3
MIN_BUDGET, DEFAULT_BUDGET = 32, 512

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


def search(
    space: Space, goal: Goal, roll: Roll, rows: Sequence[int], fresh: Sequence[int], budget: int, seed: int
) -> Outcome:
    """Spend `budget` rollouts in all: on `rows` to find a winner, then one on each of `fresh` to confirm it."""
    rng, candidates = np.random.default_rng(seed), space.candidates()
    order = np.resize(rng.permutation(rows), budget - len(fresh))
    tried, scores = np.empty(0, dtype=int), np.empty((0, len(goal.names)))

    def fit() -> list[Surrogate]:
        places = np.array([space.place(preset) for preset in candidates])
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
            candidates = space.zoom(candidates, candidates[goal.best(np.stack([model.mean for model in models], -1))])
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
