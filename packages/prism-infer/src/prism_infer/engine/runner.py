"""From a step's work to logits: run every lane, compose them, and project once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from prism_infer.engine.cache import Cache
from prism_infer.engine.request import Request
from prism_infer.engine.work import Logits, Row, Work
from prism_infer.model.features import project
from prism_infer.model.mixture import compose_branches
from prism_infer.policy.weights import PolicyWeights


class Runner(ABC):
    """A subclass has the forward passes of one cache layout."""

    cache: Cache

    def __init__(self, policy: PolicyWeights, model: PreTrainedModel) -> None:
        self._config, self._offsets, self._model = policy.config, policy.scaled_offsets, model
        self._tokens = policy.vocabulary.size

    @abstractmethod
    def prefill(self, requests: Sequence[Request]) -> Tensor:
        """Add a row to the cache for each request. -> its lanes' features, [requests,most lanes,F]."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> Tensor:
        """Feed each row of the cache its token. -> [rows,most lanes,F]."""

    def logits(self, work: Work) -> Logits:
        if work.is_prefill:
            by_lane = self.prefill([row.request for row in work.rows])
        else:
            by_lane = self.decode([row.completion.token_ids[-1] for row in work.rows])
        features = self._by_branch(by_lane, work.rows)
        coefficients = torch.tensor([row.request.coefficients for row in work.rows], device=features.device).T
        mixture = compose_branches(features, coefficients, has_negative=self._config.has_negative)
        explained = {
            index: self._own_logits(features[:, index], row.request)
            for index, row in enumerate(work.rows)
            if row.request.sampling.explain
        }
        return Logits(self._project(mixture), explained)

    def _project(self, features: Tensor) -> Tensor:
        """Without the rows that pad a model's head, which are no tokens."""
        return project(self._model, features)[:, : self._tokens]

    def _by_branch(self, features: Tensor, rows: Sequence[Row]) -> Tensor:
        """[rows,lanes,F] -> [K,rows,F]. A skipped branch gets the first lane's features, which its 0 cancels."""
        if all(len(row.request.lanes) == len(self._offsets) for row in rows):
            return features.transpose(0, 1)
        places = [
            [row.request.lanes.index(branch) if branch in row.request.lanes else 0 for row in rows]
            for branch in range(len(self._offsets))
        ]
        return features[torch.arange(len(rows), device=features.device), torch.tensor(places, device=features.device)]

    def _own_logits(self, features: Tensor, request: Request) -> dict[str, Tensor]:
        names = [self._config.branches[branch].name for branch in request.lanes]
        return dict(zip(names, self._project(features[list(request.lanes)]), strict=True))
