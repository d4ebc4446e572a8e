"""Attention over the pool in torch: the path of a CPU, and the reference for the kernel.

Spans of like size are gathered into a batch. A query that is in two spans gets the mean of their outputs, weighted by
each one's sum of exponentials.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from prism_infer.engine.ragged import TAIL, Ragged, Span, Token, slots_at
from prism_infer.model.attention import Scoring, additive_mask, attend_plainly, with_sinks

_GATHERED_ENTRIES = 8192  # at once on a CPU, which then stay in its cache
_FEW = 64  # spans with up to this many keys, or queries, are alike enough to batch


class _Batch(NamedTuple):
    """The query heads of one key head count as further queries, so that a key is read once for all of them."""

    queries: Tensor  # [spans × key heads × queries × group], among the tokens' flattened heads
    slots: Tensor  # [spans × keys]
    mask: Tensor  # [spans,1,queries × group,keys]


class _Plan(NamedTuple):
    batches: list[_Batch]
    sources: Tensor  # [parts,tokens × heads], among the batches' flattened outputs
    absent: Tensor | None  # the same shape; true where a token has no such part


class TorchAttention:
    def __init__(self, ragged: Ragged) -> None:
        self._ragged, self._plans = ragged, dict[int | None, _Plan]()

    def __call__(self, query: Tensor, entries: Tensor, scoring: Scoring) -> Tensor:
        """From the queries [tokens,heads,d] and a layer of the pool [slots,2,key heads,d]. -> [tokens,heads,d]."""
        _, _, key_heads, size = entries.shape
        if scoring.window not in self._plans:
            self._plans[scoring.window] = _Planner(self._ragged, query, key_heads, scoring.window).plan()
        batches, sources, absent = self._plans[scoring.window]
        flat, outputs, sums, parts = query.reshape(-1, size), [], [], sources.shape[0]
        for queries, slots, mask in batches:
            gathered = entries.index_select(0, slots).view(mask.shape[0], -1, 2, key_heads, size)
            key, value = gathered.permute(2, 0, 3, 1, 4).unbind()
            own = flat.index_select(0, queries).view(mask.shape[0], key_heads, -1, size)
            output, log_sum = _attend(own, key, value, mask, scoring)
            outputs.append(output.reshape(-1, size))
            sums.append(log_sum)
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        output = joined.index_select(0, sources.flatten()).view(parts, *query.shape)
        if parts == 1 and scoring.sinks is None:
            return output[0]
        log_sums = torch.cat([log_sum.flatten() for log_sum in sums])[sources]
        log_sums = (log_sums if absent is None else log_sums.masked_fill_(absent, -torch.inf)).view(output.shape[:3])
        merged = torch.lerp(output[0], output[-1], (log_sums[-1] - log_sums[0]).sigmoid_()[..., None].to(output.dtype))
        return merged if scoring.sinks is None else with_sinks(merged, log_sums.logsumexp(0), scoring.sinks)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    if scoring.cap or not query.is_cpu:
        return attend_plainly(query, key, value, mask, scoring)
    fused: Any = torch._scaled_dot_product_flash_attention_for_cpu  # the public function hides the log-sum-exp
    return fused(query, key, value, attn_mask=mask, scale=scoring.scale)


class _Planner:
    def __init__(self, ragged: Ragged, query: Tensor, key_heads: int, window: int | None) -> None:
        self._table, self._query, self._key_heads, self._window = ragged.table, query, key_heads, window
        self._tokens, spans = Token(*ragged.tokens), ragged.spans
        self._spans = self._within_window(spans) if window else spans

    def plan(self) -> _Plan:
        spans, (tokens, heads, _) = self._spans, self._query.shape
        is_tail = Span(*spans.T).part == TAIL
        stems, tails = spans[~is_tail], spans[is_tail]
        if len(stems) == len(tails) and (stems[:, :2] == tails[:, :2]).all():  # no stem is shared: read both at once
            readings = [np.stack([stems, tails], 1)]
        else:
            readings = [part[:, None] for part in (stems, tails) if len(part)]
        batches, sources, done = [], np.full((len(readings), tokens * heads), -1), 0
        for reading, own_sources in zip(readings, sources, strict=True):
            for members in self._alike(reading):
                batch, queries, real = self._batch(reading[members])
                own_sources[queries[real]] = done + real.nonzero()[0]
                batches.append(batch)
                done += len(queries)
        absent = sources < 0
        sources = np.where(absent, sources[::-1], sources)  # its own other part, since another row's might be NaN
        return _Plan(batches, self._on_device(sources), self._on_device(absent) if absent.any() else None)

    def _within_window(self, spans: np.ndarray) -> np.ndarray:
        """Without the keys that none of a span's queries sees, though each keeps its last position."""
        span, positions = Span(*spans.T), self._tokens.position
        earliest = np.array([positions[first : first + count].min() for first, count in spans[:, :2]])  # type: ignore[index]
        skipped = (earliest - self._window + 1 - span.first_position).clip(0, span.keys // span.lanes - 1)
        entries = skipped * span.lanes
        shorter = span._replace(
            address=span.address + entries, keys=span.keys - entries, first_position=span.first_position + skipped
        )
        return np.stack(shorter, 1)

    def _alike(self, reading: np.ndarray) -> Iterator[list[int]]:
        """Padding to a batch's largest at most doubles a span's keys, or its queries."""
        span, alike = Span(*reading.transpose(2, 0, 1)), defaultdict(list)
        sizes = zip(span.queries[:, 0].tolist(), span.keys.sum(1).tolist(), strict=True)  # type: ignore[index,attr-defined]
        for index, (queries, keys) in enumerate(sizes):
            alike[((queries - 1) // _FEW).bit_length(), ((keys - 1) // _FEW).bit_length()].append(index)
        for (_, doublings), members in alike.items():
            most = max(1, _GATHERED_ENTRIES // (_FEW << doublings)) if self._query.is_cpu else len(members)
            yield from (members[start : start + most] for start in range(0, len(members), most))

    def _batch(self, reading: np.ndarray) -> tuple[_Batch, np.ndarray, np.ndarray]:
        """From [spans,parts read at once,fields]. Also gives its flattened queries, and which are no padding."""
        first, count = reading[:, 0, :2].T[..., None]
        offset, heads = np.arange(count.max()), self._query.shape[1]
        tokens = first + np.minimum(offset, count - 1)
        slots, visible = zip(*(self._keys(part, tokens) for part in reading.transpose(1, 0, 2)), strict=True)
        head = np.arange(heads).reshape(self._key_heads, 1, -1)
        queries = tokens[:, None, :, None] * heads + head
        real = np.broadcast_to((offset < count)[:, None, :, None], queries.shape)
        mask = additive_mask(self._on_device(np.concatenate(visible, -1)), self._query.dtype)
        batch = _Batch(
            self._on_device(queries.ravel()),
            self._on_device(np.concatenate(slots, -1).ravel()),
            mask.repeat_interleave(heads // self._key_heads, 1)[:, None],
        )
        return batch, queries.ravel(), real.ravel()

    def _keys(self, spans: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their slots [spans,keys], and which of them each of `tokens` sees, [spans,queries,keys]."""
        span: Any = Span(*spans.T[..., None])
        key = np.arange(span.keys.max())
        slots = slots_at(self._table, span.address + np.minimum(key, span.keys - 1))  # unwritten ones may hold NaN
        step, lane = np.divmod(key, span.lanes)
        lane = np.where(key < span.keys, lane, -1)[:, None]
        last = (self._tokens.position[tokens] - span.first_position)[..., None]  # type: ignore[index]
        visible = (step[:, None] <= last) & (lane == (self._tokens.lane[tokens] % span.lanes)[..., None])  # type: ignore[index]
        return slots, visible & (step[:, None] > last - self._window) if self._window else visible

    def _on_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._query.device)
