"""The weightings at which rows are compared. They treat all rewards alike, so their mean is the equal one."""

from collections.abc import Sequence
from itertools import combinations

Weighting = dict[str, float]


def shared_by(chosen: Sequence[str], names: Sequence[str]) -> Weighting:
    return {name: (name in chosen) / len(chosen) for name in names}


def weightings_of(names: Sequence[str]) -> list[Weighting]:
    """For two rewards, steps of a quarter. For more: each alone, each pair, and all."""
    if len(names) == 2:
        return [{names[0]: 1 - step / 4, names[1]: step / 4} for step in range(5)]
    return [shared_by(chosen, names) for count in (1, 2, len(names)) for chosen in combinations(names, count)]


def is_equal(weights: Weighting) -> bool:
    return len(set(weights.values())) == 1


def in_words(weights: Weighting) -> str:
    return " : ".join(f"{weight:.2g}" for weight in weights.values())
