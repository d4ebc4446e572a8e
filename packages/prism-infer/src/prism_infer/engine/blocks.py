"""Lending out the blocks of the KV pool, and finding those that already hold the opening of a prompt."""

import hashlib
import math
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

BLOCK = 16  # entries
SCRATCH = 0  # the block that nobody gets, where padding is written


def blocks_for(entries: int) -> int:
    return (entries + BLOCK - 1) // BLOCK


class PoolSize(NamedTuple):
    """Room for `rows` of up to `row_entries` each and some to spare, unless that is over `most_entries`."""

    rows: int
    row_entries: int
    spare_entries: int = 0
    most_entries: float = math.inf

    @property
    def row_blocks(self) -> int:
        return blocks_for(self.row_entries) + 1  # a stem and a tail may each end inside a block

    @property
    def blocks(self) -> int:
        """With the scratch block. One row always fits."""
        wanted = self.rows * self.row_blocks + blocks_for(self.spare_entries)
        return 1 + int(min(wanted, max(self.row_blocks, self.most_entries / BLOCK)))


def names_of(ids: Sequence[int], scales: Sequence[float]) -> list[bytes]:
    """A name for each block of a stem, which stands for the weights and for every token up to its end."""
    digest, names = hashlib.blake2b(array("d", scales), digest_size=16), []
    for start in range(0, len(ids), BLOCK):
        digest.update(array("q", ids[start : start + BLOCK]))
        names.append(digest.digest())
    return names


class Blocks:
    """A named block outlives its users, until it is the longest unused and its room is needed."""

    def __init__(self, count: int) -> None:
        self._empty = list(range(count - 1, SCRATCH, -1))
        self._users: Counter[int] = Counter()
        self._named: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def in_use(self) -> int:
        return len(self._users)

    def take(self, names: Sequence[bytes], count: int) -> tuple[list[int], int] | None:
        """`count` blocks, and how many at their start hold what `names` stand for. None if there are too few."""
        found = []
        for name in names:
            if name not in self._named:
                break
            found.append(self._named[name])
        if count - len(found) > len(self._empty) + len(self._idle) - sum(block in self._idle for block in found):
            return None
        for block in found:
            self._idle.pop(block, None)
        taken = found + [self._empty.pop() if self._empty else self._evict() for _ in range(count - len(found))]
        self._users.update(taken)
        return taken, len(found)

    def name(self, block: int, name: bytes) -> None:
        if name not in self._named:
            self._named[name], self._names[block] = block, name

    def give_back(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a prompt is evicted from its end
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                if block in self._names:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def forget(self) -> None:
        self._empty += self._idle
        for table in (self._named, self._names, self._idle):
            table.clear()

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._named[self._names.pop(block)]
        return block
