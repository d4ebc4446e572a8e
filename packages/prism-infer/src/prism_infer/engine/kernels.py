"""Attention over the pool in Triton. All lengths are read on the device, so a CUDA graph can replay it.

A span is cut into tiles of queries, and its keys into splits, so that even one row fills the GPU. The first kernel
gives each query an output and a log-sum-exp for each split of each of its spans, and the second merges them.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations, so its functions have only those of constants.

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from prism_infer.engine.blocks import BLOCK
from prism_infer.engine.ragged import Span
from prism_infer.model.attention import Scoring

TILE_ROWS, TILE_KEYS = 64, 64  # a row is one head of one query
MAX_SPLITS = 16
_NO_WINDOW = 1 << 30


@triton.jit(do_not_specialize=["splits", "window"], do_not_specialize_on_alignment=["positions_ptr", "lanes_ptr"])
def attend_tile(
    query_ptr, entries_ptr, tiles_ptr, table_ptr, positions_ptr, lanes_ptr, outputs_ptr, sums_ptr,
    query_stride, splits, window, scale,
    CAP: tl.constexpr, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr, FIELDS: tl.constexpr,
):  # fmt: skip
    tile, key_head, split = tiles_ptr + tl.program_id(0) * FIELDS, tl.program_id(1), tl.program_id(2)
    first_query, queries, address, keys = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    if queries == 0:
        return
    lanes, first_position, part = tl.load(tile + 4).to(tl.int32), tl.load(tile + 5), tl.load(tile + 6)

    row, column = tl.arange(0, ROWS), tl.arange(0, PADDED_SIZE)
    real, in_head = row // GROUP < queries, column[None, :] < SIZE
    token, head = first_query + tl.minimum(row // GROUP, queries - 1), key_head * GROUP + row % GROUP
    last_step = (tl.load(positions_ptr + token) - first_position).to(tl.int32)
    own_lane = tl.load(lanes_ptr + token).to(tl.int32) % lanes
    start = tl.maximum(tl.min(last_step) - window + 1, 0) * lanes
    end = tl.minimum(keys.to(tl.int32), (tl.max(last_step) + 1) * lanes)
    share = tl.cdiv(tl.cdiv(tl.maximum(end - start, 0), splits), KEYS) * KEYS
    start += split * share
    end = tl.minimum(end, start + share)
    if start >= end:
        return

    query = tl.load(query_ptr + (token * query_stride + head * SIZE)[:, None] + column[None, :], in_head, other=0.0)
    largest = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row which has seen nothing gives no NaN
    total, output = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, PADDED_SIZE], tl.float32)
    for first_key in range(start, end, KEYS):
        index = first_key + tl.arange(0, KEYS)
        there = index < end
        slot = tl.load(table_ptr + (address + index) // BLOCK, there, other=0) * BLOCK + (address + index) % BLOCK
        key_ptr = entries_ptr + ((slot * 2 * KEY_HEADS + key_head) * SIZE)[:, None] + column[None, :]
        key = tl.load(key_ptr, there[:, None] & in_head, other=0.0)
        value = tl.load(key_ptr + KEY_HEADS * SIZE, there[:, None] & in_head, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # tanh
        back = last_step[:, None] - (index // lanes)[None, :]
        visible = there[None, :] & (back >= 0) & (back < window) & ((index % lanes)[None, :] == own_lane[:, None])
        scores = tl.where(visible, scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, fading = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        total = total * fading + tl.sum(weights, 1)
        output = output * fading[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        largest = new_largest

    place, saw = ((token * KEY_HEADS * GROUP + head) * 2 + part) * splits + split, real & (total != 0)
    total = tl.where(saw, total, 1.0)
    tl.store(sums_ptr + place, largest + tl.log(total), saw)
    tl.store(outputs_ptr + place[:, None] * SIZE + column[None, :], output / total[:, None], saw[:, None] & in_head)


@triton.jit(do_not_specialize=["pieces"])
def merge_pieces(
    outputs_ptr, sums_ptr, sinks_ptr, merged_ptr, pieces,
    SINKS: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, MOST: tl.constexpr,
):  # fmt: skip
    row, piece, column = tl.program_id(0).to(tl.int64), tl.arange(0, MOST), tl.arange(0, PADDED_SIZE)
    sums = tl.load(sums_ptr + row * pieces + piece, piece < pieces, other=-float("inf"))
    written = (sums != -float("inf"))[:, None] & (column[None, :] < SIZE)
    outputs = tl.load(outputs_ptr + (row * pieces + piece)[:, None] * SIZE + column[None, :], written, other=0.0)
    largest = tl.maximum(tl.max(sums), -1e30)
    weights = tl.exp(sums - largest)
    total = tl.maximum(tl.sum(weights), 1e-30)  # so that padding gets 0
    if SINKS > 0:
        total += tl.exp(tl.minimum(tl.load(sinks_ptr + row % SINKS).to(tl.float32) - largest, 80.0))
    merged = tl.sum(outputs * weights[:, None], 0) / total
    tl.store(merged_ptr + row * SIZE + column, merged.to(merged_ptr.dtype.element_ty), column < SIZE)


def tile_rows(group: int) -> int:
    return max(TILE_ROWS, triton.next_power_of_2(group))


def tiles_of(spans: np.ndarray, group: int) -> np.ndarray:
    """The same spans, cut so that each has at most a tile's rows. There are at most two for each token."""
    size, queries = tile_rows(group) // group, spans[:, Span._fields.index("queries")]
    counts = (queries + size - 1) // size
    tiles, skipped = (
        spans.repeat(counts, 0),
        size * (np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)),
    )
    tiles[:, 0] += skipped
    tiles[:, 1] = np.minimum(size, tiles[:, 1] - skipped)
    return tiles


def constants(key_heads: int, group: int, size: int, cap: float | None) -> dict[str, Any]:
    """What `attend_tile` is compiled for."""
    shape = {"KEY_HEADS": key_heads, "GROUP": group, "SIZE": size, "PADDED_SIZE": max(16, triton.next_power_of_2(size))}
    tile = {"ROWS": tile_rows(group), "KEYS": TILE_KEYS if size <= 128 else TILE_KEYS // 2}
    return shape | tile | {"CAP": float(cap or 0), "BLOCK": BLOCK, "FIELDS": len(Span._fields)}


@dataclass(frozen=True)
class KernelAttention:
    tiles: Tensor
    table: Tensor
    positions: Tensor
    lanes: Tensor

    def __call__(self, query: Tensor, entries: Tensor, scoring: Scoring) -> Tensor:
        """As `TorchAttention`."""
        (tokens, heads, size), key_heads = query.shape, entries.shape[2]
        query = query if query.stride()[1:] == (size, 1) else query.contiguous()
        splits = max(1, min(MAX_SPLITS, 512 // tokens))
        sums = query.new_full((tokens, heads, 2 * splits), -torch.inf, dtype=torch.float32)
        outputs, merged = sums.new_empty(*sums.shape, size), query.new_empty(query.shape)
        fixed = constants(key_heads, heads // key_heads, size, scoring.cap)
        attend_tile[len(self.tiles), key_heads, splits](
            *(query, entries, self.tiles, self.table, self.positions, self.lanes, outputs, sums),
            *(query.stride(0), splits, scoring.window or _NO_WINDOW, scoring.scale),
            **fixed,
            num_stages=2 if query.itemsize == 2 else 1,
        )
        sinks, count = (sums, 0) if scoring.sinks is None else (scoring.sinks, heads)  # without any, it reads none
        merge_pieces[tokens * heads,](
            outputs, sums, sinks, merged, 2 * splits, count, size, fixed["PADDED_SIZE"], 2 * MAX_SPLITS
        )
        return merged
