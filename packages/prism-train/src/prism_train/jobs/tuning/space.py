"""The weightings that tuning chooses among."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from math import comb

import numpy as np

from prism_infer import PolicyConfig, Preset, PrismError
from prism_infer.internal import MAX_STRENGTH, normalize_weights

DEFAULT_MAX_STRENGTH = 6.0
INNER_POINTS, OUTER_POINTS = 130, 20
HIGH_GAMMA = 0.3
ZOOM = 0.25
_STRENGTHS = (1.5, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0, 12.0)


def strengths(most: float) -> list[float]:
    """Those above 1 that are tried, rising to `most`."""
    if not 1 <= most <= MAX_STRENGTH:
        raise PrismError(f"max_strength must be from 1 to {MAX_STRENGTH:g}, got {most}")
    return [strength for strength in (*(s for s in _STRENGTHS if s < most), float(most)) if strength > 1]


@dataclass(frozen=True)
class Space:
    """A candidate's place is its stretched weights and its γ, since those are all that decoding sees of it."""

    config: PolicyConfig
    max_strength: float = DEFAULT_MAX_STRENGTH

    def __post_init__(self) -> None:
        strengths(self.max_strength)  # refuses one that is out of range

    def candidates(self) -> list[Preset]:
        """The default; then an even lattice, and a coarser one's edge at each strength, all at each of three γ.

        Stretching weights from inside the lattice would only give points that are there already.
        """
        config, count = self.config, len(self.config.rewards)
        points = [(shares, 1.0) for shares in (np.full(count, 1 / count), *_lattice(count, INNER_POINTS))]
        edge = [shares for shares in _lattice(count, OUTER_POINTS) if shares.min() == 0]
        points += [(shares, strength) for strength in strengths(self.max_strength) for shares in edge]
        gammas = sorted({0.0, config.gamma, HIGH_GAMMA}) if config.has_negative else [0.0]
        return self._distinct(
            [self.default, *(self._preset(shares, gamma, strength) for gamma in gammas for shares, strength in points)]
        )

    @property
    def default(self) -> Preset:
        config = self.config
        shares = np.array(normalize_weights(config.default_weights, config.rewards))
        return self._preset(shares, config.gamma if config.has_negative else 0.0, 1.0)

    def place(self, preset: Preset) -> tuple[float, ...]:
        return (*self.config.stretched(preset.weights, preset.strength), preset.gamma)

    def zoom(self, candidates: list[Preset], centre: Preset) -> list[Preset]:
        """`candidates`, and then a copy of them shrunk towards `centre`, since an optimum lies between them."""
        shrunk = ZOOM * np.array([self.place(preset) for preset in candidates]) + (1 - ZOOM) * np.array(
            self.place(centre)
        )
        return self._distinct([*candidates, *map(self._at, shrunk)])

    def _at(self, place: np.ndarray) -> Preset:
        """The preset of the least strength that reaches `place`."""
        default = np.array(normalize_weights(self.config.default_weights, self.config.rewards))
        away = place[:-1] - default
        strength = max(1.0, *(-away[default > 0] / default[default > 0]))
        return self._preset((default + away / strength).clip(min=0), place[-1], strength)

    def _preset(self, shares: np.ndarray, gamma: float, strength: float) -> Preset:
        weights = dict(zip(self.config.rewards, shares.round(4).tolist(), strict=True))
        return Preset(
            weights=weights, gamma=round(gamma, 4), strength=round(strength, 3), confirmed_at_step=self.config.step
        )

    def _distinct(self, presets: Sequence[Preset]) -> list[Preset]:
        first: dict[tuple[float, ...], Preset] = {}
        for preset in presets:
            first.setdefault(tuple(round(value, 3) for value in self.place(preset)), preset)
        return list(first.values())


def _lattice(count: int, most: int) -> list[np.ndarray]:
    """All weights of `count` rewards in steps of 1/n, for the largest n up to 20 that gives at most `most`."""
    parts = max([n for n in range(1, 21) if comb(n + count - 1, n) <= most], default=1)
    return [np.bincount(picks, minlength=count) / parts for picks in combinations_with_replacement(range(count), parts)]
