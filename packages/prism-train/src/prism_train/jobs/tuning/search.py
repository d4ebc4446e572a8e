"""Thompson sampling over weights, γ and strength. A batch tries many candidates, as each row has its own weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from prism_infer import Preset, PrismError
from prism_train.display.estimates import Estimate
from prism_train.jobs.tuning.confirm import Confirmation
from prism_train.jobs.tuning.goal import Goal
from prism_train.jobs.tuning.space import Space
from prism_train.jobs.tuning.surrogate import Surrogate

ROUNDS = 6
ZOOM_ROUND = 3
MIN_BUDGET, DEFAULT_BUDGET = 32, 512

# Given (row number, weighting) pairs, the rewards of one rollout each: [rollouts,N], with NaN for missing.
# Calls with the same turn use the same seeds.
Roll = Callable[[Sequence[tuple[int, Preset]], int], np.ndarray]


@dataclass(frozen=True)
class Outcome:
    """`estimated` [C,N] is the search's view of each candidate; `confirmed` is the winner on fresh prompts.

    Args:
        gain: of the search's favourite over the default weights on those prompts, in what is maximised.
    """

    candidates: list[Preset]
    estimated: np.ndarray
    winner: int
    confirmed: Mapping[str, Estimate]
    meets_goal: bool
    rollouts: int
    gain: Estimate | None

    @property
    def preset(self) -> Preset:
        return self.candidates[self.winner]

    @property
    def is_default(self) -> bool:
        return self.winner == 0


def search(
    space: Space, goal: Goal, roll: Roll, rows: Sequence[int], fresh: Sequence[int], budget: int, seed: int
) -> Outcome:
    """Spend `budget` rollouts in all: on `rows` to find a favourite, and on `fresh` to try it beside the default."""
    rng, candidates = np.random.default_rng(seed), space.candidates()
    order = np.resize(rng.permutation(rows), budget - 2 * len(fresh))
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
        rolled = roll([(int(number), candidates[pick]) for number, pick in zip(numbers, picks, strict=True)], done)
        tried, scores = np.concatenate([tried, picks]), np.concatenate([scores, rolled])
        models = fit()
        if done == ZOOM_ROUND:
            candidates = space.zoom(candidates, candidates[goal.best(np.stack([model.mean for model in models], -1))])
            models = fit()

    estimated = np.stack([model.mean for model in models], -1)
    # To be confirmed, a favourite must clear a requirement by its interval, and by the error of its own estimate.
    errors = [(model.std, model.noise / np.sqrt(len(fresh))) for model in models]
    margin = np.stack([np.hypot(own, confirming) + 2 * confirming for own, confirming in errors], -1)
    favourite = goal.best(estimated, margin)

    def confirm(pick: int) -> Confirmation:
        rolled = roll([(number, candidates[pick]) for number in fresh], 0)
        _scored(goal, rolled)
        return Confirmation(goal, rolled)

    ours, usual = confirm(favourite), confirm(0)
    gain = ours.gain_over(usual)
    beaten = ours.meets_goal and gain is not None and gain.above_zero
    winner, result = (0, usual) if usual.meets_goal and not beaten else (favourite, ours)
    return Outcome(
        candidates, estimated, winner, result.estimates, result.meets_goal, len(tried) + 2 * len(fresh), gain
    )


def _scored(goal: Goal, scores: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    present = ~np.isnan(scores)
    for name, has in zip(goal.names, present.T, strict=True):
        if not has.any():
            raise PrismError(f"reward {name!r} gave None for every rollout; use prompts that it applies to")
    return list(zip(scores.T, present.T, strict=True))
