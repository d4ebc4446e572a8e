"""Decoding plain rows against the model's own cache, which has one length for all of them."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from prism_infer.model.blend import scales_tensor
from prism_infer.model.positions import rope_switch
from prism_infer.model.rows import Lane, call_model, lay_out

_CACHES = ("past_key_values", "cache_params", "cache", "state")


class Cohort:
    """Lanes that start together. They are known by their place in `lanes`; `first` has their logits, [lanes,V].

    Args:
        padded: lanes may differ in length, share their stems, and leave the batch when they end. Otherwise the
            model only ever sees what its own `generate` would show it for prompts of one length.
    """

    def __init__(self, model: PreTrainedModel, lanes: Sequence[Lane], offsets: Tensor, *, padded: bool) -> None:
        self._model, self._padded = model, padded
        self._cache: Any = None
        self._cache_name = next((name for name in inspect.signature(model.forward).parameters if name in _CACHES), "")
        self._lanes = list(range(len(lanes)))  # the lane in each row of the cache
        ids, mask, shifts = lay_out(lanes, offsets, pad_left=True)
        stem = ids.shape[1] - offsets.shape[1] if padded and not rope_switch(model.config) else 0
        self._mask, self._scales = mask[:, :0], scales_tensor([lane.scales for lane in lanes], ids.device)
        if stem > 0 and mask[:, stem - 1].all():
            one_lane_of = {(lane.ids, lane.scales): row for row, lane in enumerate(lanes)}
            rows, places = list(one_lane_of.values()), {prompt: place for place, prompt in enumerate(one_lane_of)}
            self._select(rows)
            self._feed(ids[rows, :stem], mask[rows, :stem])
            self._select([places[lane.ids, lane.scales] for lane in lanes])
            ids, mask, shifts = ids[:, stem:], mask[:, stem:], shifts[:, stem:]
        self.first = self._feed(ids, mask, shifts)

    def step(self, tokens: Mapping[int, int]) -> dict[int, Tensor]:
        """Feed each lane its token, and return its logits [V]. A lane that gets none has ended."""
        if self._padded and len(tokens) < len(self._lanes):
            self._select([row for row, lane in enumerate(self._lanes) if lane in tokens])
            self._lanes = [lane for lane in self._lanes if lane in tokens]
        ids = self._mask.new_tensor([[tokens.get(lane, 0)] for lane in self._lanes])
        return dict(zip(self._lanes, self._feed(ids, torch.ones_like(ids)), strict=True))

    def _select(self, rows: list[int]) -> None:
        index = torch.tensor(rows, device=self._mask.device)
        self._mask = self._mask[index]
        if self._scales is not None:
            self._scales = self._scales[index]
        if self._mask.shape[1]:  # it has been fed
            self._cache.reorder_cache(index)

    def _feed(self, ids: Tensor, mask: Tensor, shifts: Tensor | None = None) -> Tensor:
        self._mask = torch.cat([self._mask, mask], 1)
        options = {self._cache_name: self._cache} | ({"attention_mask": self._mask} if self._padded else {})
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = call_model(
            self._model, ids, shifts, self._scales, position_ids=positions, use_cache=True, logits_to_keep=1, **options
        )
        self._cache = output.get(self._cache_name)
        if self._cache is None:
            raise NotImplementedError("it returns no cache")
        return output.logits[:, -1]
