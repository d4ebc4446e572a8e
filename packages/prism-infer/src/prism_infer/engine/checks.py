"""Refusing a request that a policy could not decode to its end."""

import math
from collections.abc import Sequence

from prism_infer.engine.request import Request
from prism_infer.errors import PrismError
from prism_infer.model.positions import context_length
from prism_infer.policy.weights import PolicyWeights


def usable_length(policy: PolicyWeights) -> int | None:
    """The most tokens that a prompt and its completion may have: the model's context, less any inserted prefix."""
    context = context_length(policy.model.config)
    return None if context is None else context - len(policy.config.inserted_ids)


def check_length(prompt_tokens: int, max_new_tokens: int, limit: int | None) -> None:
    if prompt_tokens == 0:
        raise PrismError("the prompt is empty")
    if limit is not None and prompt_tokens + max_new_tokens > limit:
        raise PrismError(
            f"the prompt has {prompt_tokens} tokens and up to {max_new_tokens} may follow, over the limit of {limit}; "
            "shorten the prompt or ask for fewer tokens"
        )


def check_ids(policy: PolicyWeights, ids: Sequence[int]) -> None:
    vocabulary = len(policy.model.get_input_embeddings().weight)
    if min(ids, default=0) < 0 or max(ids, default=0) >= vocabulary:
        raise PrismError(f"the prompt has token ids outside 0 to {vocabulary - 1}")


def check_request(policy: PolicyWeights, request: Request) -> None:
    check_length(len(request.prompt_ids), request.sampling.max_new_tokens, usable_length(policy))
    check_ids(policy, request.prompt_ids)
    sampling = request.sampling
    if max(sampling.logit_bias or [0]) >= policy.vocabulary.size:
        raise PrismError(f"logit_bias has token ids outside 0 to {policy.vocabulary.size - 1}")
    if request.constraint and (sampling.min_tokens or sampling.ignore_eos):
        raise PrismError("a constrained reply ends when it is whole; leave min_tokens and ignore_eos out")
    count = len(policy.config.mixed)
    if len(request.coefficients) != count or not math.isclose(sum(request.coefficients), 1, abs_tol=1e-4):
        raise PrismError(f"coefficients must be {count} numbers that sum to 1: {request.coefficients}")
