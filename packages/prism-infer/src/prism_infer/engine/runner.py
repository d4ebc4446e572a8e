"""From a step's work to logits: run every lane, compose them, and project once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from prism_infer.engine.scheduler import Cache
from prism_infer.engine.work import Logits, Row, Work
from prism_infer.model.mixture import compose_branches
from prism_infer.policy.weights import PolicyWeights


class Runner(Protocol):
    """What the engine asks for logits."""

    @property
    def cache(self) -> Cache: ...

    def logits(self, work: Work) -> Logits | None:
        """None if the pass only read part of a prompt."""

    def refresh(self, policy: PolicyWeights) -> None:
        """Take up new offsets and adapters, and what has changed in the model's own tensors."""

    def clear(self) -> None:
        """Start from an empty `cache`."""

    def warm_up(self) -> None:
        """Do now what a later pass would have to wait for."""


class PolicyRunner(ABC):
    """What the runners of one policy share. A subclass has the forward passes of one kind of cache."""

    def __init__(self, policy: PolicyWeights) -> None:
        self._config, self._tokens = policy.config, policy.vocabulary.size

    @abstractmethod
    def features(self, work: Work) -> Tensor:
        """Of each lane of `work.rows`, row after row, in a form that can be mixed. -> [lanes,F]."""

    def project(self, features: Tensor) -> Tensor:
        """Float32 logits."""
        return features.float()

    def logits(self, work: Work) -> Logits | None:
        features, rows = self.features(work), work.rows
        if not rows:
            return None
        starts = list(accumulate((len(row.lanes) for row in rows), initial=0))
        explained = {
            index: self._own_logits(features[starts[index] : starts[index + 1]], row)
            for index, row in enumerate(rows)
            if row.sampling.explain
        }
        mixture = self._mixture(features, rows, starts) if len(self._config.branches) > 1 else features
        return Logits(self.project(mixture)[:, : self._tokens], explained)  # rows that pad a head are no tokens

    def _mixture(self, features: Tensor, rows: Sequence[Row], starts: Sequence[int]) -> Tensor:
        """A skipped branch gets the first lane's features, which its 0 cancels."""
        count, device = len(self._config.branches), features.device
        if len(features) < count * len(rows):
            places = [
                start + (row.lanes.index(branch) if branch in row.lanes else 0)
                for row, start in zip(rows, starts, strict=False)
                for branch in range(count)
            ]
            features = features[torch.tensor(places).to(device, non_blocking=True)]
        factors = torch.tensor([row.factors for row in rows]).to(device, non_blocking=True)
        by_branch = features.unflatten(0, (len(rows), count)).transpose(0, 1)
        return compose_branches(by_branch, factors.T, has_negative=self._config.has_negative)

    def _own_logits(self, features: Tensor, row: Row) -> dict[str, Tensor]:
        names = [self._config.branches[branch].name for branch in row.lanes]
        return dict(zip(names, self.project(features)[:, : self._tokens], strict=True))
