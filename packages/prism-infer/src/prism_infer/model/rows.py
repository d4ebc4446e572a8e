"""The fallback layout: a plain row per branch, with the model's own attention, cache and logits."""

import inspect
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, PreTrainedModel

from prism_infer.engine.request import Request
from prism_infer.model.packing import Group


def _left_pad(prompts: Sequence[Sequence[int]], width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    width = max(width, *map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=device)
    starts = torch.tensor([width - len(prompt) for prompt in prompts], device=device)
    return ids, (torch.arange(width, device=device) >= starts[:, None]).long()


def _positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


def rows_forward(model: PreTrainedModel, groups: Sequence[Group], offsets: Tensor) -> Tensor:
    """The logits that predict each completion token, under each branch's offsets [K,P,D]. -> [K,tokens,V]."""
    branches, prefix_length, _ = offsets.shape
    device = offsets.device
    prompts = [group.prompt_ids for group in groups for _ in group.completions]
    completions = [torch.tensor(ids, device=device) for group in groups for ids in group.completions]
    ids, mask = _left_pad(prompts, prefix_length, device)
    tokens = pad_sequence(completions, batch_first=True)
    real = pad_sequence([torch.ones_like(ids) for ids in completions], batch_first=True)
    shifts = F.pad(offsets, (0, 0, ids.shape[1] - prefix_length, tokens.shape[1] - 1))
    embeddings = model.get_input_embeddings()(torch.cat([ids, tokens[:, :-1]], 1))
    mask = torch.cat([mask, real[:, 1:]], 1).repeat(branches, 1)
    logits = model(
        inputs_embeds=(embeddings + shifts[:, None]).to(embeddings.dtype).flatten(0, 1),
        attention_mask=mask,
        position_ids=_positions(mask),
        use_cache=False,
        logits_to_keep=tokens.shape[1],
    ).logits[:, -tokens.shape[1] :]
    return logits.unflatten(0, (branches, -1))[:, real.bool()]


class _Cohort:
    """Requests admitted together. They share one cache, since a stock cache has one length."""

    def __init__(self, model: PreTrainedModel, mask: Tensor) -> None:
        self.model, self.mask = model, mask
        self.cache = DynamicCache(config=model.config)
        self.cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def feed(self, embeddings: Tensor, mask: Tensor) -> Tensor:
        self.mask = torch.cat([self.mask, mask], 1)
        return self.model(
            inputs_embeds=embeddings,
            attention_mask=self.mask,
            position_ids=_positions(self.mask)[:, -mask.shape[1] :],
            use_cache=True,
            logits_to_keep=1,
            **{self.cache_name: self.cache},
        ).logits[:, -1]

    def select(self, rows: list[int]) -> None:
        if rows != list(range(len(self.mask))):
            index = torch.tensor(rows, device=self.mask.device)
            if self.mask.shape[1]:
                self.cache.reorder_cache(index)
            self.mask = self.mask[index]


class RowsBatch:
    """The same interface as `FoldedBatch`, with logits in place of hidden states."""

    def __init__(self, model: PreTrainedModel, offsets: Tensor) -> None:
        self._model, self._offsets = model, offsets
        self._rows: list[tuple[_Cohort, list[int]]] = []  # and the cohort's row for each lane

    def admit(self, requests: Sequence[Request]) -> Tensor:
        prefix_length = self._offsets.shape[1]
        prompts = list(dict.fromkeys(request.prompt_ids for request in requests))
        ids, mask = _left_pad(prompts, prefix_length, self._model.device)
        embeddings = self._model.get_input_embeddings()(ids)
        cohort = _Cohort(self._model, mask[:, :0])
        if ids.shape[1] > prefix_length:
            cohort.feed(embeddings[:, :-prefix_length], mask[:, :-prefix_length])
        sources = [prompts.index(request.prompt_ids) for request in requests for _ in request.lanes]
        cohort.select(sources)
        shifts = self._offsets[[branch for request in requests for branch in request.lanes]]
        prefixes = (embeddings[sources, -prefix_length:] + shifts).to(embeddings.dtype)
        logits = cohort.feed(prefixes, mask[sources, -prefix_length:])
        numbers = iter(range(len(sources)))
        added = [[next(numbers) for _ in request.lanes] for request in requests]
        self._rows += [(cohort, lanes) for lanes in added]
        return pad_sequence([logits[lanes] for lanes in added], batch_first=True)

    def advance(self, tokens: Sequence[int]) -> Tensor:
        outputs = {}
        for cohort in dict.fromkeys(cohort for cohort, _ in self._rows):
            members = [row for row, (owner, _) in enumerate(self._rows) if owner is cohort]
            cohort.select([lane for row in members for lane in self._rows[row][1]])
            ids = torch.tensor(
                [[tokens[row]] for row in members for _ in self._rows[row][1]], device=self._model.device
            )
            logits = cohort.feed(self._model.get_input_embeddings()(ids), torch.ones_like(ids))
            numbers = iter(range(len(ids)))
            for row in members:
                self._rows[row] = (cohort, [next(numbers) for _ in self._rows[row][1]])
                outputs[row] = logits[self._rows[row][1]]
        return pad_sequence([outputs[row] for row in range(len(self._rows))], batch_first=True)

    def keep(self, order: Sequence[int]) -> None:
        self._rows = [self._rows[old] for old in order]
