"""Which requests run in a step, and which wait."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Protocol

from prism_infer.engine.request import Completion
from prism_infer.engine.work import Draw, Feed, Row, Work


class Cache(Protocol):
    """Where the rows' keys and values are."""

    def next_feed(self, row: Row, feeds: Sequence[Feed]) -> Feed | None:
        """Make room for a new row, and say what a pass that has `feeds` should read of it. None if it must wait."""

    def release(self, row: Row) -> None:
        """Give up any room that it has."""

    def forget(self) -> None:
        """Let no later row reuse what has been computed."""


class Scheduler:
    """First come, first served. A long prompt stays at the head of `waiting` until all of it has been read."""

    def __init__(self, cache: Cache, max_rows: int) -> None:
        self._cache, self._max_rows = cache, max_rows
        self.waiting: deque[Row] = deque()
        self.running: list[Row] = []

    def schedule(self) -> Iterator[Work]:
        """A step's passes, at most one of each kind. Answer each with `advance` or `fail` before taking the next."""
        if self.running:
            yield Work([Feed(row, row.length - 1, row.length) for row in self.running], is_prefill=False)
        if feeds := self._next_prefill():
            yield Work(feeds, is_prefill=True)

    def fail(self, work: Work, error: Exception) -> list[Completion]:
        """Free the rows, and return the completions that ended. New rows first get another try, alone and afresh."""
        rows = [feed.row for feed in work.feeds]
        self._cache.forget()
        self._remove(rows)
        if work.is_prefill and not rows[0].alone:
            for row in reversed(rows):
                row.alone = True
                self.waiting.appendleft(row)
            return []
        for row in rows:
            row.fail(error)
        return [row.completion for row in rows]

    def advance(self, work: Work, draws: Sequence[Draw]) -> list[Completion]:
        """Give each row its token, free the rows that end, and return the completions that grew."""
        for row, draw in zip(work.rows, draws, strict=True):
            row.append(draw)
        if work.is_prefill:
            self.running += work.rows
        if ended := [row for row in work.rows if row.completion.finish_reason]:
            self._remove(ended)
        return [row.completion for row in work.rows]

    def cancel(self, completion: Completion) -> None:
        if completion.finish_reason is None:
            completion.finish_reason = "cancelled"
            self._remove([row for row in (*self.running, *self.waiting) if row.completion is completion])

    def _next_prefill(self) -> list[Feed]:
        feeds: list[Feed] = []
        while self.waiting and len(self.running) + len(feeds) < self._max_rows:
            row = self.waiting[0]
            if (feeds and (feeds[0].row.alone or row.alone)) or not (feed := self._cache.next_feed(row, feeds)):
                break
            feeds.append(feed)
            if feed.end < row.length:
                break
            self.waiting.popleft()
        return feeds

    def _remove(self, rows: Sequence[Row]) -> None:
        gone = set(rows)
        for row in rows:
            self._cache.release(row)
        self.running = [row for row in self.running if row not in gone]
        self.waiting = deque(row for row in self.waiting if row not in gone)
