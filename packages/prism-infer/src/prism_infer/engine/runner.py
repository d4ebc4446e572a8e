"""From a step's work to logits: run every lane, compose them, and project once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from prism_infer.engine.cache import Cache
from prism_infer.engine.work import Logits, Row, Work
from prism_infer.model.blend import with_adapters
from prism_infer.model.features import project
from prism_infer.model.mixture import compose_branches
from prism_infer.policy.weights import PolicyWeights


class Runner(ABC):
    """A subclass has the forward passes of one cache layout."""

    cache: Cache

    def __init__(self, policy: PolicyWeights, model: PreTrainedModel) -> None:
        self._config, self._offsets, self._model = (
            policy.config,
            policy.scaled_offsets,
            with_adapters(model, policy.reward_adapters),
        )
        self._tokens = policy.vocabulary.size

    @abstractmethod
    def prefill(self, rows: Sequence[Row]) -> Tensor:
        """Add them to the cache. -> their lanes' features, [rows,most lanes,F]."""

    @abstractmethod
    def decode(self, rows: Sequence[Row]) -> Tensor:
        """Feed each row of the cache its latest token. -> [rows,most lanes,F]."""

    def logits(self, work: Work) -> Logits:
        by_lane = self.prefill(work.rows) if work.is_prefill else self.decode(work.rows)
        features = self._by_branch(by_lane, work.rows)
        coefficients = torch.tensor([row.factors for row in work.rows], device=features.device).T
        mixture = compose_branches(features, coefficients, has_negative=self._config.has_negative)
        explained = {
            index: self._own_logits(features[:, index], row)
            for index, row in enumerate(work.rows)
            if row.sampling.explain
        }
        return Logits(self._project(mixture), explained)

    def _project(self, features: Tensor) -> Tensor:
        """Without the rows that pad a model's head, which are no tokens."""
        return project(self._model, features)[:, : self._tokens]

    def _by_branch(self, features: Tensor, rows: Sequence[Row]) -> Tensor:
        """[rows,lanes,F] -> [K,rows,F]. A skipped branch gets the first lane's features, which its 0 cancels."""
        if all(len(row.lanes) == len(self._offsets) for row in rows):
            return features.transpose(0, 1)
        places = [
            [row.lanes.index(branch) if branch in row.lanes else 0 for row in rows]
            for branch in range(len(self._offsets))
        ]
        return features[torch.arange(len(rows), device=features.device), torch.tensor(places, device=features.device)]

    def _own_logits(self, features: Tensor, row: Row) -> dict[str, Tensor]:
        names = [self._config.branches[branch].name for branch in row.lanes]
        return dict(zip(names, self._project(features[row.lanes]), strict=True))
