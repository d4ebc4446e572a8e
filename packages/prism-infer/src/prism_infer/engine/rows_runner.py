"""The fallback forward passes: a plain row per lane, with the model's own attention, cache and logits."""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prism_infer.engine.cache import Cohort, CohortCache, CohortRow
from prism_infer.engine.request import Request
from prism_infer.engine.runner import Runner
from prism_infer.model.rows import left_pad, positions_of
from prism_infer.policy.weights import PolicyWeights


class RowsRunner(Runner):
    cache: CohortCache

    def __init__(self, policy: PolicyWeights) -> None:
        super().__init__(policy, policy.model)
        self.cache = CohortCache()
        takes_cache = "cache" in inspect.signature(policy.model.forward).parameters
        self._cache_argument = "cache" if takes_cache else "past_key_values"

    def prefill(self, requests: Sequence[Request]) -> Tensor:
        prefix_length = self._offsets.shape[1]
        prompts = list(dict.fromkeys(request.prompt_ids for request in requests))
        ids, mask = left_pad(prompts, prefix_length, self._model.device)
        embeddings = self._model.get_input_embeddings()(ids)
        cohort = Cohort(self._model, mask[:, :0])
        if ids.shape[1] > prefix_length:
            self._feed(cohort, embeddings[:, :-prefix_length], mask[:, :-prefix_length])
        sources = [prompts.index(request.prompt_ids) for request in requests for _ in request.lanes]
        cohort.select(sources)
        shifts = self._offsets[[branch for request in requests for branch in request.lanes]]
        prefixes = (embeddings[sources, -prefix_length:] + shifts).to(embeddings.dtype)
        logits = self._feed(cohort, prefixes, mask[sources, -prefix_length:])
        numbers = iter(range(len(sources)))
        added = [CohortRow(cohort, [next(numbers) for _ in request.lanes]) for request in requests]
        self.cache.rows += added
        return pad_sequence([logits[row.lanes] for row in added], batch_first=True)

    def decode(self, tokens: Sequence[int]) -> Tensor:
        rows, outputs = self.cache.rows, {}
        for cohort in dict.fromkeys(row.cohort for row in rows):
            members = [index for index, row in enumerate(rows) if row.cohort is cohort]
            cohort.select([lane for index in members for lane in rows[index].lanes])
            ids = cohort.mask.new_tensor([[tokens[index]] for index in members for _ in rows[index].lanes])
            logits = self._feed(cohort, self._model.get_input_embeddings()(ids), torch.ones_like(ids))
            numbers = iter(range(len(ids)))
            for index in members:
                rows[index] = CohortRow(cohort, [next(numbers) for _ in rows[index].lanes])
                outputs[index] = logits[rows[index].lanes]
        return pad_sequence([outputs[index] for index in range(len(rows))], batch_first=True)

    def _feed(self, cohort: Cohort, embeddings: Tensor, mask: Tensor) -> Tensor:
        """The logits after the last of `embeddings` [plain rows,T,D]."""
        cohort.mask = torch.cat([cohort.mask, mask], 1)
        return self._model(
            inputs_embeds=embeddings,
            attention_mask=cohort.mask,
            position_ids=positions_of(cohort.mask)[:, -mask.shape[1] :],
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_argument: cohort.past},
        ).logits[:, -1]
