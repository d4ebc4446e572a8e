"""Each row's blocks in the KV pool.

A row has its stem's blocks, which it shares with every row that opens alike, and then blocks of its own for its tail.
That has an entry per token and lane, `t₀ lane 0, t₀ lane 1, t₁ lane 0, …`. All are taken when the row is admitted, so a
row that has started can always finish.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prism_infer.engine.blocks import BLOCK, Blocks, blocks_for, names_of
from prism_infer.engine.work import Feed, Row


@dataclass
class Lease:
    blocks: np.ndarray
    names: list[bytes]  # of the stem's blocks
    stem: int  # tokens
    read: int  # how many of them are in the pool, or will be after the pass that is being planned

    @property
    def tail_start(self) -> int:
        """Among its entries."""
        return len(self.names) * BLOCK


class PagedCache:
    """Args:
    pass_tokens: the most tokens of stems that one pass reads, and so the longest that running rows wait.
    """

    def __init__(self, block_count: int, prefix_length: int, pass_tokens: int) -> None:
        self.blocks, self._prefix_length, self._pass_tokens = Blocks(block_count), prefix_length, pass_tokens
        self.leases: dict[Row, Lease] = {}

    def next_feed(self, row: Row, feeds: Sequence[Feed]) -> Feed | None:
        if (lease := self.leases.get(row) or self._admit(row)) is None:
            return None
        room = self._pass_tokens - sum(min(end, self.leases[other].stem) - start for other, start, end in feeds)
        start, end = lease.read, min(lease.stem, lease.read + room)
        if start == end < lease.stem:
            self.release(row)  # what it found may be of a pass that is yet to fail
            return None
        # A later row of this very pass may use them: a layer writes all its keys before it reads any.
        for index in range(start // BLOCK, len(lease.names) if end == lease.stem else end // BLOCK):
            self.blocks.name(int(lease.blocks[index]), lease.names[index])
        lease.read = end
        return Feed(row, start, len(row.prompt_ids) if end == lease.stem else end)

    def release(self, row: Row) -> None:
        if lease := self.leases.pop(row, None):
            self.blocks.give_back(lease.blocks.tolist())

    def forget(self) -> None:
        self.blocks.forget()

    def _admit(self, row: Row) -> Lease | None:
        stem = max(0, len(row.prompt_ids) - self._prefix_length)
        names = names_of(row.prompt_ids[:stem], row.scales)
        tail = len(row.lanes) * (len(row.prompt_ids) - stem + row.sampling.max_new_tokens - 1)
        if (taken := self.blocks.take(names, len(names) + blocks_for(tail))) is None:
            return None
        blocks, found = taken
        self.leases[row] = Lease(np.array(blocks), names, stem, read=min(stem, found * BLOCK))
        return self.leases[row]
