"""Continuous batching over requests that each bring their own weights and sampling."""

import math
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

import torch

from prism_infer.engine.blocks import PoolSize
from prism_infer.engine.budget import rows_in_budget
from prism_infer.engine.checks import check_request
from prism_infer.engine.paged_runner import PagedRunner
from prism_infer.engine.request import DEFAULT_BATCH_SIZE, Completion, Request
from prism_infer.engine.rows_runner import RowsRunner
from prism_infer.engine.runner import Runner
from prism_infer.engine.sampler import draw_tokens
from prism_infer.engine.scheduler import Scheduler
from prism_infer.engine.shortcuts import shortcuts_for
from prism_infer.engine.work import Row
from prism_infer.errors import NotFinite, PrismError
from prism_infer.model.features import folds
from prism_infer.policy.weights import PolicyWeights


class Engine:
    """Call `add`, then `step` while `busy`. One thread at a time.

    Args:
        row_entries: the most KV entries that one request may need (`Request.cache_entries`).
        max_batch_size: requests decoded at once; fewer while the budget has no room for more. The rest wait.
        kv_budget_gb: by default half of a GPU's free memory, or 4 on a CPU.
        spare_entries: room for the stems of earlier requests besides, as far as the budget allows.
    """

    def __init__(
        self,
        policy: PolicyWeights,
        *,
        row_entries: int,
        max_batch_size: int = DEFAULT_BATCH_SIZE,
        kv_budget_gb: float | None = None,
        spare_entries: int = 0,
    ) -> None:
        if max_batch_size < 1:
            raise PrismError(f"max_batch_size must be 1 or more, got {max_batch_size}")
        self.policy, self.row_entries = policy, row_entries
        fitting = rows_in_budget(policy, row_entries, kv_budget_gb)
        self.longest_rows = int(min(max_batch_size, fitting))  # how many of the largest size fit at once
        if folds(policy.model):
            self.max_rows = max_batch_size
            room = PoolSize(max_batch_size, row_entries, spare_entries, most_entries=fitting * row_entries)
            self.runner: Runner = PagedRunner(policy, shortcuts_for(policy), room)
        else:
            self.max_rows, self.runner = self.longest_rows, RowsRunner(policy)
        self._scheduler = Scheduler(self.runner.cache, self.max_rows)

    def reset(self) -> None:
        """Drop every request and start from an empty cache, in the same memory."""
        self.runner.clear()
        self._scheduler = Scheduler(self.runner.cache, self.max_rows)

    @torch.no_grad()
    def refresh(self, policy: PolicyWeights) -> None:
        """Reset, and go on with a later state of the same policy, whose model's tensors were changed in place."""
        assert policy.model is self.policy.model
        self.policy = policy
        self.runner.refresh(policy)
        self.reset()

    @torch.no_grad()
    def warm_up(self) -> None:
        """Capture every CUDA graph now, and not when a batch first has its size."""
        self.runner.warm_up()

    @property
    def running(self) -> int:
        return len(self._scheduler.running)

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.waiting or self._scheduler.running)

    def check(self, request: Request) -> None:
        """Refuse a request that could not be decoded to its end. Safe to call from any thread."""
        check_request(self.policy, request)
        if (entries := request.cache_entries(self.policy.config)) > self.row_entries:
            raise PrismError(f"the request needs {entries} KV entries, over this engine's {self.row_entries}")

    def add(self, request: Request, *, streams: bool = True) -> Completion:
        """Unless it `streams`, the completion has no text until it ends."""
        self.check(request)
        row = Row(request, self.policy, streams=streams)
        self._scheduler.waiting.append(row)
        return row.completion

    def cancel(self, completion: Completion) -> None:
        self._scheduler.cancel(completion)

    @torch.no_grad()
    def step(self) -> list[Completion]:
        """Give each running request one token, read a bounded part of new prompts, and return what grew or ended.

        A request that fails ends with the reason "error", and the others go on.
        """
        changed = []
        for work in self._scheduler.schedule():
            try:
                logits = self.runner.logits(work)
                draws = draw_tokens(logits, work.rows) if logits else []
                if work.is_prefill and any(math.isnan(draw.logprob) for draw in draws):
                    raise NotFinite  # prompts that open alike can spoil each other
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # or they would hold the pass's memory
                changed += self._scheduler.fail(work, error)
            else:
                changed += self._scheduler.advance(work, draws)
        return changed

    def in_order(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """Decode `requests` with the batch kept full, and yield their completions in the same order.

        The first one that failed raises its error.
        """
        unread, pending = iter(requests), deque[Completion]()
        while True:
            room = max(0, self.max_rows - len(self._scheduler.waiting))
            pending.extend(self.add(request, streams=False) for request in islice(unread, room))
            if not pending:
                return
            self.step()
            while pending and pending[0].finish_reason:
                if pending[0].error:
                    raise pending[0].error
                yield pending.popleft()
