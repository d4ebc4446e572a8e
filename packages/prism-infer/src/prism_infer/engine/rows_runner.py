"""The general forward passes: a plain row per lane, with the model's own attention, cache and logits."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prism_infer.engine.cache import CohortCache, CohortRow
from prism_infer.engine.runner import Runner
from prism_infer.engine.work import Row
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

    def prefill(self, rows: Sequence[Row]) -> Tensor:
        together = defaultdict(list)
        for row in rows:
            together[self._batch_of(len(row.prompt_ids))].append(row)
        started: dict[Row, tuple[CohortRow, Tensor]] = {}
        for members in together.values():
            started |= dict(zip(members, self._start(members), strict=True))
        self.cache.rows += [started[row][0] for row in rows]
        return pad_sequence([started[row][1] for row in rows], batch_first=True)

    def decode(self, rows: Sequence[Row]) -> Tensor:
        cached, outputs, together = self.cache.rows, {}, defaultdict(list)
        for index, row in enumerate(rows):
            if len(row.prompt_ids) + len(row.completion.token_ids) - 1 == self._switch:
                ((cached[index], outputs[index]),) = self._start([row])  # its cache is of the short frequencies
            else:
                together[cached[index].cohort].append(index)
        for cohort, members in together.items():
            logits = cohort.step({at: rows[i].completion.token_ids[-1] for i in members for at in cached[i].places})
            outputs |= {index: torch.stack([logits[at] for at in cached[index].places]) for index in members}
        return pad_sequence([outputs[index] for index in range(len(rows))], batch_first=True)

    def _batch_of(self, length: int) -> int:
        """Prompts with the same answer can share a cohort."""
        return int(length > (self._switch or length)) if pads(self._model) else length

    def _start(self, rows: Sequence[Row]) -> list[tuple[CohortRow, Tensor]]:
        """A new cohort, which reads each row's tokens so far. -> each row's place in it, and its lanes' logits."""
        lanes: list[Lane] = []
        places = []
        for row in rows:
            places.append([len(lanes) + index for index in range(len(row.lanes))])
            ids = (*row.prompt_ids, *row.completion.token_ids)
            lanes += [Lane(ids, len(row.prompt_ids), branch, row.scales) for branch in row.lanes]
        cohort = Cohort(self._model, lanes, self._offsets, padded=pads(self._model))
        return [(CohortRow(cohort, own), cohort.first[own]) for own in places]
