"""What to maximise, and what must hold."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prism_infer import PrismError


@dataclass(frozen=True)
class Requirement:
    text: str
    index: int
    sign: int  # 1 for >=, -1 for <=
    bound: float


class Goal:
    """Scores are arrays whose last axis follows `names`."""

    def __init__(self, names: Sequence[str], maximize: str | None, require: Sequence[str]) -> None:
        self.names, self.maximize = list(names), maximize
        self._target = None if maximize is None else self._index(maximize)
        self.requirements = [self._parse(text) for text in require]

    def _index(self, name: str) -> int:
        if name not in self.names:
            raise PrismError(f"unknown reward {name!r} in the goal; choose from {', '.join(self.names)}")
        return self.names.index(name)

    def _parse(self, text: str) -> Requirement:
        match = re.fullmatch(r"(.+?)([<>])=\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*", text)
        if not match or not math.isfinite(float(match[3])):
            raise PrismError(f'cannot read the requirement {text!r}; write it as "name>=0.95" or "name<=2", in quotes')
        return Requirement(text, self._index(match[1].strip()), 1 if match[2] == ">" else -1, float(match[3]))

    def value(self, scores: np.ndarray) -> np.ndarray:
        return scores.mean(-1) if self._target is None else scores[..., self._target]

    def shortfall(self, scores: np.ndarray, margin: np.ndarray | float = 0.0) -> np.ndarray:
        """By how much the requirements are missed in all, with each score taken `margin` worse."""
        total, margin = np.zeros(scores.shape[:-1]), np.broadcast_to(margin, scores.shape)
        for need in self.requirements:
            total += np.maximum(0, need.sign * (need.bound - scores[..., need.index]) + margin[..., need.index])
        return total

    def best(self, scores: np.ndarray, margin: np.ndarray | float = 0.0) -> int:
        """Of candidates [C,N]: the highest that meets the requirements, or else the closest to meeting them."""
        return int(np.lexsort((-self.value(scores), self.shortfall(scores, margin)))[0])
