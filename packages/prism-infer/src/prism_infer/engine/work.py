"""What passes between the engine's parts in a step: the scheduler's Work, the runner's Logits, the sampler's Draws."""

import math
import secrets
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from prism_infer.engine.request import Completion, Request
from prism_infer.errors import NotFinite, PrismError
from prism_infer.policy.weights import PolicyWeights
from prism_infer.prompts.text import TextStream


@dataclass
class Draw:
    """One sampled token. The log-probs that its request did not ask for are None."""

    token: int
    logprob: float
    top_logprobs: dict[int, float] | None = None
    branch_logprobs: dict[str, float] | None = None


class Row:
    """A request in the engine, and its completion so far.

    Attributes:
        prompt_ids: with any inserted prefix.
        factors, scales: of the branches, and of a blend's adapters.
        lanes: the branches that are computed, those whose factor is not 0.
    """

    def __init__(self, request: Request, policy: PolicyWeights, *, streams: bool = True) -> None:
        """Unless it `streams`, its text is only made when it ends."""
        self.sampling = sampling = request.sampling
        self.prompt_ids = (*request.prompt_ids, *policy.config.inserted_ids)
        self.factors, self.scales = policy.config.split(request.coefficients)
        self.lanes = [branch for branch, factor in enumerate(self.factors) if factor]
        self.completion = Completion()
        self.seed = secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64
        self._streams, self._decoded = streams or bool(sampling.stop), 0
        self.stop_ids = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else policy.config.stop_token_ids)}
        self._stream = TextStream(
            policy.vocabulary,
            stop=sampling.stop,
            skip_special_tokens=sampling.skip_special_tokens,
            new_turn=request.new_turn,
        )
        self.guide = request.constraint.guide() if request.constraint else None
        penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        self.is_adjusted = bool(penalised or sampling.logit_bias or sampling.min_tokens or self.guide)
        self.alone = False  # whether it has failed once, and gets a pass of its own

    @property
    def length(self) -> int:
        """Of its prompt and its completion so far."""
        return len(self.prompt_ids) + len(self.completion.token_ids)

    def fail(self, error: Exception) -> None:
        self.completion.error, self.completion.finish_reason = error, "error"

    def append(self, draw: Draw) -> None:
        if math.isnan(draw.logprob):
            return self.fail(NotFinite())
        if self.guide and (problem := self.guide.advance(draw.token)):
            return self.fail(PrismError(f"the reply cannot keep to its schema: {problem}"))
        completion = self.completion
        completion.token_ids.append(draw.token)
        completion.logprobs.append(draw.logprob)
        if draw.top_logprobs is not None:
            completion.top_logprobs.append(draw.top_logprobs)
        if draw.branch_logprobs is not None:
            completion.branch_logprobs.append(draw.branch_logprobs)
        ends, count = draw.token in self.stop_ids, len(completion.token_ids)
        full = count == self.sampling.max_new_tokens
        if not (self._streams or ends or full):
            return None
        for token in completion.token_ids[self._decoded : count - ends]:
            self._stream.push(token)
        self._decoded = count
        completion.finish_reason = "stop" if ends or self._stream.stopped else "length" if full else None
        completion.text = self._stream.text(final=completion.finish_reason is not None)


class Feed(NamedTuple):
    """The positions of a row that one pass reads."""

    row: Row
    start: int
    end: int


@dataclass(frozen=True)
class Work:
    """One forward pass: the latest token of each running row, or some of the new rows' prompts."""

    feeds: list[Feed]
    is_prefill: bool

    @cached_property
    def rows(self) -> list[Row]:
        """Those that are read to their end, and so get a token."""
        return [feed.row for feed in self.feeds if feed.end == feed.row.length]


@dataclass(frozen=True)
class Logits:
    """For the next token of each of a step's rows."""

    mixture: Tensor  # [rows,V]
    branches: dict[int, dict[str, Tensor]]  # for the rows that ask to `explain`: [V] by the branch's name
