"""The one decoder: continuous batching over requests that each bring their own weights and sampling."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from prism_core import mix
from prism_infer.engine.folded_runner import FoldedBatch, kv_shape
from prism_infer.engine.request import Completion, Request
from prism_infer.engine.sampler import make_generator, sample, tempered_logprobs
from prism_infer.errors import PrismError
from prism_infer.model.loading import context_length, folds, project
from prism_infer.model.onednn import prepacked
from prism_infer.model.rows import RowsBatch
from prism_infer.prompts.text import TextStream

if TYPE_CHECKING:
    from prism_infer.generation import Policy

DEFAULT_BATCH_SIZE = 64
CPU_KV_BUDGET_GB = 4.0
PREFILL_TOKENS = 2048  # per pass, unless one prompt is longer; bounds activations


@dataclass(frozen=True)
class _Row:
    request: Request
    completion: Completion
    generator: torch.Generator
    stream: TextStream


class Engine:
    """Call `add`, then `step` while `busy`. One thread at a time.

    Args:
        row_entries: the most KV entries that one request may need (`Request.cache_entries`).
        max_batch_size: requests decoded at once; fewer if the budget holds fewer rows. The rest wait.
        kv_budget_gb: by default half of a GPU's free memory, or 4 on a CPU.
        compile: run the step under torch.compile with bucketed shapes, and as CUDA graphs on a GPU.
    """

    def __init__(
        self,
        policy: "Policy",
        *,
        row_entries: int,
        max_batch_size: int = DEFAULT_BATCH_SIZE,
        kv_budget_gb: float | None = None,
        compile: bool = False,
    ) -> None:
        model = policy.model
        if max_batch_size < 1:
            raise PrismError(f"max_batch_size must be 1 or more, got {max_batch_size}")
        if compile and not folds(model):
            raise PrismError(f"a {model.config.model_type} model decodes in plain rows; leave compile off")
        if kv_budget_gb is None:
            on_gpu = model.device.type == "cuda"
            kv_budget_gb = torch.cuda.mem_get_info(model.device)[0] / 2e9 if on_gpu else CPU_KV_BUDGET_GB
        copies = 1 if folds(model) else len(policy.offsets)  # plain rows repeat the stem
        row_gb = 2 * math.prod(kv_shape(model)) * model.dtype.itemsize * row_entries * copies / 1e9
        if not row_gb <= kv_budget_gb:
            raise PrismError(
                f"one request needs {row_gb:.3g} GB of KV cache, over the budget of {kv_budget_gb:.3g} GB; "
                "allow fewer tokens or raise kv_budget_gb"
            )
        self.policy, self.row_entries, self._compile = policy, row_entries, compile
        self.max_rows = int(min(max_batch_size, kv_budget_gb / row_gb))
        self._model = prepacked(model) if folds(model) and not compile else model
        self.reset()

    def reset(self) -> None:
        """Drop every request and start from an empty cache."""
        self._waiting: deque[_Row] = deque()
        self._running: list[_Row] = []
        self._batch: FoldedBatch | RowsBatch = RowsBatch(self.policy.model, self.policy.scaled_offsets)
        if folds(self.policy.model):
            self._batch = FoldedBatch(
                self._model,
                self.policy.scaled_offsets,
                rows=self.max_rows,
                entries=self.row_entries,
                compile=self._compile,
            )

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def check(self, request: Request) -> None:
        """Refuse a request that could not be decoded to its end. Safe to call from any thread."""
        check_request(self.policy, request)
        if (entries := request.cache_entries(self.policy.config.prefix_length)) > self.row_entries:
            raise PrismError(f"the request needs {entries} KV entries, over this engine's {self.row_entries}")

    def add(self, request: Request) -> Completion:
        self.check(request)
        generator = make_generator(request.sampling, self.policy.model.device)
        row = _Row(request, Completion(), generator, TextStream(self.policy.tokenizer, request.sampling))
        self._waiting.append(row)
        return row.completion

    def cancel(self, completion: Completion) -> None:
        if completion.finish_reason is None:
            completion.finish_reason = "cancelled"
            self._waiting = deque(row for row in self._waiting if row.completion is not completion)
            self._drop_finished()

    @torch.no_grad()
    def step(self) -> list[Completion]:
        """Give each running request one token, admit what fits, and return the completions that grew."""
        if self._running:
            self._emit(self._running, self._batch.advance([row.completion.token_ids[-1] for row in self._running]))
        while admitted := self._admissions():
            self._running += admitted
            self._emit(admitted, self._batch.admit([row.request for row in admitted]))
        grown = [row.completion for row in self._running]
        self._drop_finished()
        return grown

    def in_order(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """Decode `requests` with the batch kept full, and yield their completions in the same order."""
        unread, pending = iter(requests), deque[Completion]()
        while True:
            pending.extend(map(self.add, islice(unread, self.max_rows - len(self._waiting))))
            if not pending:
                return
            self.step()
            while pending and pending[0].finish_reason:
                yield pending.popleft()

    def _admissions(self) -> list[_Row]:
        admitted: list[_Row] = []
        prompts: set[tuple[int, ...]] = set()
        while self._waiting and len(self._running) + len(admitted) < self.max_rows:
            prompts.add(self._waiting[0].request.prompt_ids)
            if len(prompts) > 1 and len(prompts) * max(map(len, prompts)) > PREFILL_TOKENS:
                break
            admitted.append(self._waiting.popleft())
        return admitted

    def _drop_finished(self) -> None:
        alive = [i for i, row in enumerate(self._running) if row.completion.finish_reason is None]
        if len(alive) < len(self._running):
            # The last rows fill the holes, so that the others' cache stays where it is.
            staying, spare = set(alive), [i for i in alive if i >= len(alive)]
            order = [i if i in staying else spare.pop() for i in range(len(alive))]
            self._batch.keep(order)
            self._running = [self._running[i] for i in order]

    def _emit(self, rows: Sequence[_Row], features: Tensor) -> None:
        """Mix the lanes' features [rows,lanes,F], project once, and sample."""
        width, settings = features.shape[1], [row.request.sampling for row in rows]
        factors = [
            [c for c in row.request.coefficients if c] + [0.0] * (width - len(row.request.lanes)) for row in rows
        ]
        mixed = mix(features.transpose(0, 1), torch.tensor(factors, device=features.device).T)
        logprobs = tempered_logprobs(project(self._model, mixed), settings)
        tokens = sample(logprobs, settings, [row.generator for row in rows])
        drawn = torch.stack([tokens.float(), logprobs.gather(1, tokens[:, None])[:, 0]], 1).tolist()
        for i, (row, (token, logprob)) in enumerate(zip(rows, drawn, strict=True)):
            if math.isnan(logprob):
                raise PrismError("the model's logits are not finite: its weights are damaged or have diverged")
            if row.request.sampling.top_logprobs:
                values, ids = logprobs[i].topk(min(row.request.sampling.top_logprobs, logprobs.shape[1]))
                row.completion.top_logprobs.append(dict(zip(ids.tolist(), values.tolist(), strict=True)))
            if row.request.sampling.explain:
                names = [self.policy.config.branches[branch].name for branch in row.request.lanes]
                logits = project(self._model, features[i, : len(names)])
                own = tempered_logprobs(logits, [row.request.sampling] * len(names))[:, int(token)]
                row.completion.branch_logprobs.append(dict(zip(names, own.tolist(), strict=True)))
            self._append(row, int(token), logprob)

    def _append(self, row: _Row, token: int, logprob: float) -> None:
        completion, sampling = row.completion, row.request.sampling
        completion.token_ids.append(token)
        completion.logprobs.append(logprob)
        ends = token in sampling.stop_token_ids or (
            not sampling.ignore_eos and token in self.policy.config.stop_token_ids
        )
        if not ends:
            row.stream.push(token)
        if ends or row.stream.stopped:
            completion.finish_reason = "stop"
        elif len(completion.token_ids) == sampling.max_new_tokens:
            completion.finish_reason = "length"
        completion.text = row.stream.text(final=completion.finish_reason is not None)


def check_length(prompt_tokens: int, max_new_tokens: int, limit: int | None) -> None:
    if prompt_tokens == 0:
        raise PrismError("the prompt is empty")
    if limit is not None and prompt_tokens + max_new_tokens > limit:
        raise PrismError(
            f"the prompt has {prompt_tokens} tokens and up to {max_new_tokens} may follow, over the limit of {limit}; "
            "shorten the prompt or ask for fewer tokens"
        )


def check_request(policy: "Policy", request: Request) -> None:
    check_length(len(request.prompt_ids), request.sampling.max_new_tokens, context_length(policy.model.config))
    vocabulary = len(policy.model.get_input_embeddings().weight)
    if min(request.prompt_ids) < 0 or max(request.prompt_ids) >= vocabulary:
        raise PrismError(f"the prompt has token ids outside 0 to {vocabulary - 1}")
    if len(request.coefficients) != len(policy.offsets) or not math.isclose(sum(request.coefficients), 1, abs_tol=1e-4):
        raise PrismError(f"coefficients must be {len(policy.offsets)} numbers that sum to 1: {request.coefficients}")
