"""The general forward passes: a plain row per lane, with the model's own attention, cache and logits."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from prism_infer.engine.runner import PolicyRunner
from prism_infer.engine.work import Feed, Row, Work
from prism_infer.model.blend import with_adapters
from prism_infer.model.cohort import Cohort
from prism_infer.model.features import pads
from prism_infer.model.positions import rope_switch
from prism_infer.model.rows import Lane
from prism_infer.policy.weights import PolicyWeights

PASS_TOKENS = 2048  # of padded prompts, unless one is longer


class _Seat(NamedTuple):
    cohort: Cohort
    places: list[int]  # each lane's in the cohort


class CohortCache(dict[Row, _Seat]):
    """A cohort sheds its dropped rows when it next runs. Prompts are read whole, and nothing is kept for later ones."""

    def next_feed(self, row: Row, feeds: Sequence[Feed]) -> Feed | None:
        prompts = {(other.prompt_ids, other.scales) for other in (row, *(feed.row for feed in feeds))}
        fits = len(prompts) == 1 or len(prompts) * max(len(ids) for ids, _ in prompts) <= PASS_TOKENS
        return Feed(row, 0, row.length) if fits else None

    def release(self, row: Row) -> None:
        self.pop(row, None)

    def forget(self) -> None:
        pass


class RowsRunner(PolicyRunner):
    cache: CohortCache

    def __init__(self, policy: PolicyWeights) -> None:
        super().__init__(policy)
        self._switch = rope_switch(policy.model.config)
        self.refresh(policy)
        self.clear()

    def refresh(self, policy: PolicyWeights) -> None:
        self._model, self._offsets = with_adapters(policy.model, policy.reward_adapters), policy.scaled_offsets

    def clear(self) -> None:
        self.cache = CohortCache()

    def warm_up(self) -> None:
        pass

    def features(self, work: Work) -> Tensor:
        starting, stepping, logits = defaultdict(list), defaultdict(list), dict[Row, Tensor]()
        for row in work.rows:
            if work.is_prefill or row.length - 1 == self._switch:  # its cache would be of the short frequencies
                starting[self._batch_of(row.length)].append(row)
            else:
                stepping[self.cache[row].cohort].append(row)
        for rows in starting.values():
            logits |= self._start(rows)
        for cohort, rows in stepping.items():
            own = cohort.step({at: row.completion.token_ids[-1] for row in rows for at in self.cache[row].places})
            logits |= {row: torch.stack([own[at] for at in self.cache[row].places]) for row in rows}
        return torch.cat([logits[row] for row in work.rows])

    def _batch_of(self, length: int) -> int:
        """Prompts with the same answer can share a cohort."""
        return int(length > (self._switch or length)) if pads(self._model) else length

    def _start(self, rows: Sequence[Row]) -> dict[Row, Tensor]:
        """Seat them in a new cohort, which reads each one's tokens so far. -> their lanes' logits."""
        lanes: list[Lane] = []
        places = {}
        for row in rows:
            places[row] = [len(lanes) + index for index in range(len(row.lanes))]
            ids = (*row.prompt_ids, *row.completion.token_ids)
            lanes += [Lane(ids, len(row.prompt_ids), branch, row.scales) for branch in row.lanes]
        cohort = Cohort(self._model, lanes, self._offsets, padded=pads(self._model))
        self.cache.update({row: _Seat(cohort, own) for row, own in places.items()})
        return {row: cohort.first[own] for row, own in places.items()}
