"""What passes between the engine's parts in a step: the scheduler's Work, the runner's Logits, the sampler's Draws."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from prism_infer.engine.request import Completion, Request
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
    """A request in the engine, with any inserted prefix after its prompt, and its completion so far."""

    def __init__(self, request: Request, policy: PolicyWeights) -> None:
        sampling = request.sampling
        self.request = replace(request, prompt_ids=(*request.prompt_ids, *policy.config.inserted_ids))
        self.completion = Completion()
        self.generator = torch.Generator(policy.model.device)
        if sampling.seed is None:
            self.generator.seed()
        else:
            self.generator.manual_seed(sampling.seed % 2**63)
        self._stop_ids = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else policy.config.stop_token_ids)}
        self._stream = TextStream(
            policy.tokenizer, stop=sampling.stop, skip_special_tokens=sampling.skip_special_tokens
        )

    def append(self, draw: Draw) -> None:
        completion = self.completion
        completion.token_ids.append(draw.token)
        completion.logprobs.append(draw.logprob)
        if draw.top_logprobs is not None:
            completion.top_logprobs.append(draw.top_logprobs)
        if draw.branch_logprobs is not None:
            completion.branch_logprobs.append(draw.branch_logprobs)
        ends = draw.token in self._stop_ids
        if not ends:
            self._stream.push(draw.token)
        if ends or self._stream.stopped:
            completion.finish_reason = "stop"
        elif len(completion.token_ids) == self.request.sampling.max_new_tokens:
            completion.finish_reason = "length"
        completion.text = self._stream.text(final=completion.finish_reason is not None)


@dataclass(frozen=True)
class Work:
    """The rows that are in the cache already, in its order, and the new ones, in a batch per forward pass."""

    decoding: list[Row]
    prefills: list[list[Row]]

    @cached_property
    def rows(self) -> list[Row]:
        return [*self.decoding, *(row for batch in self.prefills for row in batch)]


@dataclass(frozen=True)
class Logits:
    """For the next token of each of a step's rows."""

    mixture: Tensor  # [rows,V]
    branches: dict[int, dict[str, Tensor]]  # for the rows that ask to `explain`: [V] by the branch's name
