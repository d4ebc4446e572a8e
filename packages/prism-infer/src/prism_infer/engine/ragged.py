"""One pass over rows of any lengths, as flat tables: its tokens, and which keys each of them reads.

An address counts entries along `table`, the blocks of all the pass's rows one after another. Two samples of the prompt
`a b c` with a prefix of 1 and two lanes, each decoding its first token x or y, are:

    token       x  x  y  y          span        queries    keys
    position    3  3  3  3          the stem    x x y y    a b        read once for both rows
    lane        0  1  0  1          a tail      x x        c c x x    a query sees those of its own lane
                                    a tail      y y        c c y y
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prism_infer.engine.blocks import BLOCK
from prism_infer.engine.paged_cache import Lease
from prism_infer.engine.work import Feed, Row, Work

STEM, TAIL = 0, 1


class Token(NamedTuple):
    id: int
    position: int
    lane: int
    slot: int  # where its key and value go; an address until the table is whole
    shift: int  # 1 + its place among the branches' flattened offsets, or 0 for none


class Span(NamedTuple):
    """Consecutive queries and the consecutive keys that they read. Key j is at `first_position + j // lanes`."""

    first_query: int
    queries: int
    address: int
    keys: int
    lanes: int
    first_position: int
    part: int  # a query is in at most one STEM span and one TAIL span


@dataclass(frozen=True)
class Ragged:
    """Args:
    tokens: [fields of Token,T].
    spans: [S,fields of Span].
    scales: [T,N] in a blend.
    readout: the tokens whose hidden states are the lanes of the rows that get a token.
    copies: [2,entries], slots to copy from and to after the pass. Samples of a prompt compute their prefix once.
    """

    tokens: np.ndarray
    spans: np.ndarray
    table: np.ndarray
    scales: np.ndarray | None
    readout: list[int]
    copies: np.ndarray


def slots_at(table: np.ndarray, addresses: np.ndarray) -> np.ndarray:
    return table[addresses // BLOCK] * BLOCK + addresses % BLOCK


def flatten(work: Work, leases: dict[Row, Lease], prefix_length: int) -> Ragged:
    builder, address = _Builder(prefix_length, work.is_prefill), 0
    for feed in work.feeds:
        builder.add(feed, leases[feed.row], address)
        address += BLOCK * len(leases[feed.row].blocks)
    table = np.concatenate([leases[feed.row].blocks for feed in work.feeds])
    tokens = np.array(builder.tokens).T.copy()
    slot = Token._fields.index("slot")
    tokens[slot] = slots_at(table, tokens[slot])
    return Ragged(
        tokens,
        np.array(builder.stems + builder.tails),
        table,
        np.array(builder.scales, dtype=np.float32) if work.feeds[0].row.scales else None,
        builder.readout,
        slots_at(table, np.array(builder.copies, dtype=int).reshape(-1, 2).T),
    )


class _Builder:
    def __init__(self, prefix_length: int, is_prefill: bool) -> None:
        self._prefix_length, self._is_prefill = prefix_length, is_prefill
        self.tokens: list[tuple[int, ...]] = []
        self.scales: list[tuple[float, ...]] = []
        self.stems: list[Span] = []
        self.tails: list[Span] = []
        self.readout: list[int] = []
        self.copies: list[tuple[int, int]] = []
        self._last_stem: tuple[int, int] | None = None  # its last block, and its length
        self._prefixes: dict[object, tuple[int, list[int]]] = {}  # each one's address and readout

    def add(self, feed: Feed, lease: Lease, address: int) -> None:
        row, start, end = feed
        tail_address, lanes = address + lease.tail_start, len(row.lanes)
        tail_keys = lanes * max(0, end - lease.stem)
        alike = (row.prompt_ids, row.scales, tuple(row.lanes)) if self._is_prefill and start >= lease.stem else None
        if alike in self._prefixes:
            source, readout = self._prefixes[alike]
            self.copies += [(source + entry, tail_address + entry) for entry in range(tail_keys)]
            self.readout += readout
            return
        first = len(self.tokens)
        self.tokens += [(row.prompt_ids[at], at, 0, address + at, 0) for at in range(start, min(end, lease.stem))]
        first_of_tail = len(self.tokens)
        for at in range(max(start, lease.stem), end):
            self._add_lanes(row, at, tail_address + (at - lease.stem) * lanes)
        self.scales += [row.scales] * (len(self.tokens) - first)
        self._add_stem(lease, Span(first, len(self.tokens) - first, address, min(end, lease.stem), 1, 0, STEM))
        if tail_keys:
            queries, readout = len(self.tokens) - first_of_tail, list(range(len(self.tokens) - lanes, len(self.tokens)))
            self.tails.append(Span(first_of_tail, queries, tail_address, tail_keys, lanes, lease.stem, TAIL))
            self.readout += readout
            if self._is_prefill:
                self._prefixes[row.prompt_ids, row.scales, tuple(row.lanes)] = (tail_address, readout)

    def _add_lanes(self, row: Row, position: int, address: int) -> None:
        left, size = len(row.prompt_ids) - position, self._prefix_length
        token = row.prompt_ids[position] if left > 0 else row.completion.token_ids[-left]
        for lane, branch in enumerate(row.lanes):
            shift = 1 + branch * size + size - left if left > 0 else 0
            self.tokens.append((token, position, lane, address + lane, shift))

    def _add_stem(self, lease: Lease, span: Span) -> None:
        """Neighbours that read the same stem share a span."""
        stem = (int(lease.blocks[(span.keys - 1) // BLOCK]), span.keys) if span.keys else None
        if stem and stem == self._last_stem:
            self.stems[-1] = self.stems[-1]._replace(queries=self.stems[-1].queries + span.queries)
        elif stem:
            self.stems.append(span)
        self._last_stem = stem
