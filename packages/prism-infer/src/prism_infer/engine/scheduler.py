"""Which requests run in a step, and which wait."""

from collections import deque
from collections.abc import Iterator, Sequence

from prism_infer.engine.cache import Cache
from prism_infer.engine.request import Completion
from prism_infer.engine.work import Draw, Row, Work
from prism_infer.model.blend import Scales

PREFILL_TOKENS = 2048  # per pass, unless one prompt is longer; bounds activations


class Scheduler:
    """First come, first served. `running[i]` owns row i of the cache."""

    def __init__(self, cache: Cache, max_rows: int) -> None:
        self._cache, self._max_rows = cache, max_rows
        self.waiting: deque[Row] = deque()
        self.running: list[Row] = []

    def schedule(self) -> Iterator[Work]:
        """A step's passes. Answer each with `advance` or `fail` before taking the next."""
        if self.running:
            yield Work(list(self.running), is_prefill=False)
        while admitted := self._next_prefill():
            self.running += admitted
            yield Work(admitted, is_prefill=True)

    def fail(self, work: Work, error: Exception) -> list[Completion]:
        """Free the rows, and return the completions that ended. New rows first get another try, one at a time."""
        staying = len(self.running) - len(work.rows)
        self._cache.wipe(range(staying, len(self.running)))
        self._cache.keep(range(staying))
        del self.running[staying:]
        if work.is_prefill and len(work.rows) > 1:
            for row in reversed(work.rows):
                row.alone = True
                self.waiting.appendleft(row)
            return []
        for row in work.rows:
            row.fail(error)
        return [row.completion for row in work.rows]

    def advance(self, work: Work, draws: Sequence[Draw]) -> list[Completion]:
        """Give each row its token, free the rows that end, and return the completions that grew."""
        for row, draw in zip(work.rows, draws, strict=True):
            row.append(draw)
        if failed := [index for index, row in enumerate(self.running) if row.completion.error]:
            self._cache.wipe(failed)
        self._drop_finished()
        return [row.completion for row in work.rows]

    def cancel(self, completion: Completion) -> None:
        if completion.finish_reason is None:
            completion.finish_reason = "cancelled"
            self.waiting = deque(row for row in self.waiting if row.completion is not completion)
            self._drop_finished()

    def _next_prefill(self) -> list[Row]:
        admitted: list[Row] = []
        prompts: set[tuple[tuple[int, ...], Scales]] = set()  # each is computed once
        while self.waiting and len(self.running) + len(admitted) < self._max_rows:
            prompts.add((self.waiting[0].prompt_ids, self.waiting[0].scales))
            if len(prompts) > 1 and len(prompts) * max(len(ids) for ids, _ in prompts) > PREFILL_TOKENS:
                break
            if admitted and (admitted[0].alone or self.waiting[0].alone):
                break
            admitted.append(self.waiting.popleft())
        return admitted

    def _drop_finished(self) -> None:
        alive = [i for i, row in enumerate(self.running) if row.completion.finish_reason is None]
        if len(alive) < len(self.running):
            # The last rows fill the holes, so that the others' cache stays where it is.
            staying, spare = set(alive), [i for i in alive if i >= len(alive)]
            order = [i if i in staying else spare.pop() for i in range(len(alive))]
            self._cache.keep(order)
            self.running = [self.running[i] for i in order]
