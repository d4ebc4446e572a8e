"""Attention over a `Packing`, with a gradient, in memory that is linear in its tokens.

Queries are cut into rows of a bounded length, each with the keys that it may see, and rows of like size are batched
into blocks. Unless all the masks are small, a block's is built for each of its two passes, and never kept.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from prism_infer.model.attention import Scoring, additive_mask, attend_plainly, with_sinks
from prism_infer.model.packing import PROMPT, Packing, Place

ROW_QUERIES = 512
MASK_ENTRIES = {"cpu": 1 << 22, "gpu": 1 << 24}  # in one block
_MIN_ROW_QUERIES = 64
_PADDING = -1


class _Row(NamedTuple):
    """Indices among all tokens, stems first."""

    queries: range
    keys: np.ndarray


@dataclass(eq=False)
class _Block:
    queries: Tensor  # [rows,queries]
    keys: Tensor  # [rows,keys]
    mask: Tensor | None = None


class Attention:
    """For the queries of the stems, or of the tails, in all layers that have the window and the kind of `scoring`."""

    def __init__(self, packing: Packing, scoring: Scoring, *, of_stems: bool) -> None:
        self._packing, self._window, self._first = packing, scoring.window, 0 if of_stems else packing.stem_count
        longest = max(len(place.stem) for place in packing.places)
        self._causal = of_stems and scoring.fuses and longest <= (scoring.window or longest)  # which needs no mask
        rows = [row for place in packing.places for row in (self._stem_rows if of_stems else self._tail_rows)(place)]
        most = MASK_ENTRIES["cpu" if packing.ids.is_cpu else "gpu"] // (1 if scoring.fuses else 8)
        batches = list(_batched(rows, np.inf if self._causal else most))
        queries = [_padded([row.queries for row in batch]) for batch in batches]
        keys = [_padded([row.keys for row in batch]) for batch in batches]
        self._blocks = [_Block(*map(self._on_device, pair)) for pair in zip(queries, keys, strict=True)]
        self._small = self._causal or sum(q.size * k.shape[1] for q, k in zip(queries, keys, strict=True)) <= most
        order = np.concatenate([block.ravel() for block in queries])
        self._outputs = self._on_device(order.argsort()[(order == _PADDING).sum() :])

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """From its own queries and the keys of all tokens up to them, [tokens,heads,d] each."""
        inputs = (query, key, value, scoring)
        outputs = [
            self._attend(block, *inputs)
            if self._small or not torch.is_grad_enabled()
            else checkpoint(self._attend, block, *inputs, use_reentrant=False, preserve_rng_state=False)
            for block in self._blocks
        ]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, self._outputs)

    def _attend(self, block: _Block, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        mask = block.mask if self._causal or block.mask is not None else additive_mask(self.visible(block), query.dtype)
        block.mask = mask if self._small else None
        query, key, value = _rows(query, block.queries - self._first), _rows(key, block.keys), _rows(value, block.keys)
        with torch.autocast("cpu" if query.is_cpu else "cuda", enabled=False):
            if mask is not None and not scoring.fuses:
                output, log_sums = (x.transpose(1, 2) for x in attend_plainly(query, key, value, mask, scoring))
                return with_sinks(output, log_sums, scoring.sinks).flatten(0, 1)
            if not query.is_cpu:  # the memory-efficient kernel, the one that takes masks, has no grouped heads
                key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
            output = F.scaled_dot_product_attention(
                query, key, value, mask, is_causal=self._causal, scale=scoring.scale, enable_gqa=query.is_cpu
            )
        return output.transpose(1, 2).flatten(0, 1)

    def visible(self, block: _Block) -> Tensor:
        """A query sees the keys of its prompt and of its own completion, up to its position. -> [rows,1,Q,K]."""
        positions, owners = self._packing.positions, self._packing.owners
        query, key = block.queries[:, :, None], block.keys[:, None, :]
        visible = ((owners[key] == PROMPT) | (owners[key] == owners[query])) & (key != _PADDING)
        visible &= positions[key] <= positions[query]
        if self._window:
            visible &= positions[key] > positions[query] - self._window
        return visible[:, None]

    def _stem_rows(self, place: Place) -> Iterator[_Row]:
        stem, size = place.stem, max(1, len(place.stem)) if self._causal else ROW_QUERIES
        for start in range(0, len(stem), size):
            yield self._row(stem[start : start + size], stem[: start + size])

    def _tail_rows(self, place: Place) -> Iterator[_Row]:
        """Short completions share a row, so that a long stem's keys are not copied for each of them."""
        prefix, *completions = (_shifted(part, self._first) for part in (place.prefix, *place.completions))
        room = len(prefix) + max(_MIN_ROW_QUERIES, len(place.stem) // 2, *map(len, completions))
        runs = [prefix]
        for completion in completions:
            if len(runs[-1]) + len(completion) <= min(room, ROW_QUERIES):
                runs[-1] = range(runs[-1].start, completion.stop)
            else:
                runs.append(completion)
        for run in runs:
            for start in range(0, len(run), ROW_QUERIES):
                own = run[: start + ROW_QUERIES]
                yield self._row(own[start:], place.stem, range(0) if run.start == prefix.start else prefix, own)

    def _row(self, queries: range, *keys: range) -> _Row:
        indices, positions = np.concatenate([np.arange(k.start, k.stop) for k in keys]), self._packing.host_positions
        if window := self._window:
            indices = indices[positions[indices] > positions[queries.start : queries.stop].min() - window]
        return _Row(queries, indices)

    def _on_device(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(indices).to(self._packing.ids.device)


def _batched(rows: Sequence[_Row], most_entries: float) -> Iterator[list[_Row]]:
    """The rows with the most keys first. One with under half of its batch's keys starts another, unless all are few."""
    batch: list[_Row] = []
    queries = 0
    for row in sorted(rows, key=lambda row: -len(row.keys)):
        if batch:
            keys, queries = len(batch[0].keys), max(queries, len(row.queries))
            unlike = keys > max(2 * len(row.keys), 2 * _MIN_ROW_QUERIES)
            if unlike or (len(batch) + 1) * queries * keys > most_entries:
                yield batch
                batch = []
        queries = queries if batch else len(row.queries)
        batch.append(row)
    yield batch


def _padded(rows: Sequence[range | np.ndarray]) -> np.ndarray:
    padded = np.full((len(rows), max(map(len, rows))), _PADDING)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded


def _rows(tokens: Tensor, indices: Tensor) -> Tensor:
    """[tokens,heads,d] -> [rows,heads,T,d]. Padding reads the first token."""
    return tokens.index_select(0, indices.flatten().clamp(min=0)).unflatten(0, indices.shape).transpose(1, 2)


def _shifted(indices: range, by: int) -> range:
    return range(indices.start + by, indices.stop + by)
