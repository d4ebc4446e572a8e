"""From a request body to the engine's requests."""

from dataclasses import replace
from typing import Any

from prism_infer.engine.asking import Asking
from prism_infer.engine.checks import check_ids, check_length
from prism_infer.engine.engine import Engine
from prism_infer.engine.request import Request, Sampling, for_row
from prism_infer.errors import PrismError
from prism_infer.policy.config import Weights
from prism_infer.policy.weights import PolicyWeights
from prism_infer.prompts.encoding import encode_text
from prism_infer.serving.limits import MAX_CHOICES
from prism_infer.serving.schemas import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody

COMPLETION_DEFAULT_TOKENS = 16  # as at OpenAI; a chat may run to the end of the context

_AS_GIVEN = {
    *("temperature", "top_p", "min_p", "seed", "ignore_eos", "explain", "logit_bias", "min_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}


def to_requests(engine: Engine, body: ChatBody | CompletionBody, weights: Weights, max_model_len: int) -> list[Request]:
    """One per choice, each checked, so that nothing a client sends can fail inside the engine."""
    policy, requests = engine.policy, list[Request]()
    coefficients, sampling = policy.config.coefficients(weights, body.gamma, body.strength), _sampling(policy, body)
    if isinstance(body, ChatBody):
        request = body.asking.request(policy, body.messages, coefficients, sampling)
        limit = body.max_completion_tokens or body.max_tokens or max(1, max_model_len - len(request.prompt_ids))
        distinct = [request]
    else:
        limit, asking = body.max_tokens or COMPLETION_DEFAULT_TOKENS, Asking(response_format=body.response_format)
        distinct = [
            Request(ids, coefficients, sampling, constraint=asking.constraint(policy, ids, new_turn=False))
            for ids in _prompts(policy, body)
        ]
    sampling = replace(sampling, max_new_tokens=limit)
    for request in distinct:
        check_length(len(request.prompt_ids), limit, max_model_len)
        requests += [replace(request, sampling=for_row(sampling, len(requests) + n)) for n in range(body.n)]
        engine.check(requests[-1])
    return requests


def to_tokens(policy: PolicyWeights, body: TokenizeBody) -> list[int]:
    if body.prompt is not None and body.messages is None:
        return encode_text(policy.tokenizer, body.prompt)
    if body.prompt is not None or body.messages is None:
        raise PrismError("give either prompt or messages")
    asking = Asking(tools=body.tools, chat_template_kwargs=body.chat_template_kwargs)
    return list(asking.request(policy, body.messages, (), Sampling()).prompt_ids)


def to_text(policy: PolicyWeights, body: DetokenizeBody) -> str:
    check_ids(policy, body.tokens)
    return b"".join(map(policy.vocabulary.bytes_of, body.tokens)).decode(errors="replace")


def _sampling(policy: PolicyWeights, body: ChatBody | CompletionBody) -> Sampling:
    """All but its length. Tags that will be parsed must stay in the text, even if they are special tokens."""
    parsed = isinstance(body, ChatBody) and bool(
        body.asking.offered(policy) or (body.separate_reasoning and policy.vocabulary.has_special("</think>"))
    )
    return Sampling(
        top_k=max(0, body.top_k),
        stop=tuple(body.stop),
        stop_token_ids=tuple(body.stop_token_ids),
        skip_special_tokens=body.skip_special_tokens and not parsed,
        top_logprobs=body.top_logprobs if isinstance(body, ChatBody) else body.logprobs or 0,
        **body.model_dump(include=_AS_GIVEN),
    )


def _prompts(policy: PolicyWeights, body: CompletionBody) -> list[tuple[int, ...]]:
    several = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    prompts: Any = body.prompt if several else [body.prompt]
    if len(prompts) * body.n > MAX_CHOICES:
        raise PrismError(f"prompts × n must be at most {MAX_CHOICES}, got {len(prompts) * body.n}")
    encoded = [
        tuple(encode_text(policy.tokenizer, prompt) if isinstance(prompt, str) else prompt) for prompt in prompts
    ]
    for ids in encoded:
        check_ids(policy, ids)
    return encoded
