"""The general forward passes: a plain row per lane, with the model's own attention, cache and logits."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prism_infer.engine.cache import CohortCache, CohortRow
from prism_infer.engine.request import Request
from prism_infer.engine.runner import Runner
from prism_infer.model.cohort import Cohort
from prism_infer.model.features import pads
from prism_infer.model.positions import rope_switch
from prism_infer.model.rows import Lane
from prism_infer.policy.weights import PolicyWeights


class RowsRunner(Runner):
    cache: CohortCache

    def __init__(self, policy: PolicyWeights) -> None:
        super().__init__(policy, policy.model)
        self.cache = CohortCache()
        self._switch = rope_switch(policy.model.config)

    def prefill(self, requests: Sequence[Request]) -> Tensor:
        together = defaultdict(list)
        for index, request in enumerate(requests):
            together[self._batch_of(len(request.prompt_ids))].append(index)
        started: dict[int, tuple[CohortRow, Tensor]] = {}
        for members in together.values():
            started |= dict(zip(members, self._start([requests[index] for index in members], []), strict=True))
        rows, logits = zip(*(started[index] for index in range(len(requests))), strict=True)
        self.cache.rows += rows
        return pad_sequence(list(logits), batch_first=True)

    def decode(self, tokens: Sequence[int]) -> Tensor:
        rows, outputs, together = self.cache.rows, {}, defaultdict(list)
        for index, (row, token) in enumerate(zip(rows, tokens, strict=True)):
            row.fed.append(token)
            if len(row.request.prompt_ids) + len(row.fed) - 1 == self._switch:  # its cache is of the short frequencies
                ((rows[index], outputs[index]),) = self._start([row.request], row.fed)
            else:
                together[row.cohort].append(index)
        for cohort, members in together.items():
            logits = cohort.step({place: tokens[index] for index in members for place in rows[index].places})
            outputs |= {index: torch.stack([logits[place] for place in rows[index].places]) for index in members}
        return pad_sequence([outputs[index] for index in range(len(rows))], batch_first=True)

    def _batch_of(self, length: int) -> int:
        """Prompts with the same answer can share a cohort."""
        return int(length > (self._switch or length)) if pads(self._model) else length

    def _start(self, requests: Sequence[Request], fed: list[int]) -> list[tuple[CohortRow, Tensor]]:
        """A new cohort, in which `fed` follows each prompt. -> each request's row, and its lanes' logits."""
        lanes: list[Lane] = []
        places = []
        for request in requests:
            places.append([len(lanes) + index for index in range(len(request.lanes))])
            lanes += [Lane((*request.prompt_ids, *fed), len(request.prompt_ids), branch) for branch in request.lanes]
        cohort = Cohort(self._model, lanes, self._offsets, padded=pads(self._model))
        return [
            (CohortRow(cohort, own, request, list(fed)), cohort.first[own])
            for request, own in zip(requests, places, strict=True)
        ]
