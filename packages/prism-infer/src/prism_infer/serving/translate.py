"""From a request body to the engine's requests."""

from typing import Any

from prism_infer.engine.checks import check_length
from prism_infer.engine.engine import Engine
from prism_infer.engine.request import Request, Sampling, for_row
from prism_infer.errors import PrismError
from prism_infer.policy.weights import PolicyWeights
from prism_infer.prompts.encoding import encode_prompt, encode_text, starts_turn
from prism_infer.serving.limits import MAX_CHOICES
from prism_infer.serving.schemas import ChatBody, CompletionBody

COMPLETION_DEFAULT_TOKENS = 16  # as at OpenAI; a chat may run to the end of the context


def _prompts(policy: PolicyWeights, body: ChatBody | CompletionBody) -> list[list[int]]:
    if isinstance(body, ChatBody):
        return [encode_prompt(policy.tokenizer, body.messages, tools=body.active_tools)]
    several = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    prompts: Any = body.prompt if several else [body.prompt]
    if len(prompts) * body.n > MAX_CHOICES:
        raise PrismError(f"prompts × n must be at most {MAX_CHOICES}, got {len(prompts) * body.n}")
    return [encode_text(policy.tokenizer, prompt) if isinstance(prompt, str) else prompt for prompt in prompts]


def to_requests(engine: Engine, body: ChatBody | CompletionBody, max_model_len: int) -> list[Request]:
    """One per choice, each checked, so that nothing a client sends can fail inside the engine."""
    coefficients = engine.policy.config.coefficients(body.weights, body.gamma, body.strength)
    requests: list[Request] = []
    prompts, chat = _prompts(engine.policy, body), body if isinstance(body, ChatBody) else None
    new_turn = chat is not None and starts_turn(engine.policy.tokenizer, chat.messages)
    for ids in prompts:
        if isinstance(body, ChatBody):
            limit = body.max_completion_tokens or body.max_tokens or max(1, max_model_len - len(ids))
        else:
            limit = body.max_tokens or COMPLETION_DEFAULT_TOKENS
        check_length(len(ids), limit, max_model_len)
        sampling = Sampling(
            max_new_tokens=limit,
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=max(0, body.top_k),
            seed=body.seed,
            stop=tuple(body.stop),
            stop_token_ids=tuple(body.stop_token_ids),
            skip_special_tokens=body.skip_special_tokens
            and not (chat and chat.active_tools),  # a call's tags may be special
            ignore_eos=body.ignore_eos,
            top_logprobs=body.top_logprobs if isinstance(body, ChatBody) else body.logprobs or 0,
            explain=body.explain,
        )
        for _ in range(body.n):
            requests.append(Request(tuple(ids), coefficients, for_row(sampling, len(requests)), new_turn))
        engine.check(requests[-1])
    return requests
