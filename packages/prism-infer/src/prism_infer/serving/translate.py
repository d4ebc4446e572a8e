"""From a request body to the engine's requests."""

from typing import Any

from prism_infer.engine.checks import check_length
from prism_infer.engine.engine import Engine
from prism_infer.engine.request import Request, Sampling, for_row
from prism_infer.errors import PrismError
from prism_infer.policy.weights import PolicyWeights
from prism_infer.prompts.encoding import encode_prompt, encode_text
from prism_infer.serving.limits import MAX_CHOICES
from prism_infer.serving.schemas import ChatBody, CompletionBody
from prism_infer.serving.tool_calls import template_message

COMPLETION_DEFAULT_TOKENS = 16  # as at OpenAI; a chat may run to the end of the context


def _chat_prompt(policy: PolicyWeights, body: ChatBody) -> list[int]:
    messages = [template_message(message) for message in body.messages]
    tools = body.tools if body.tools and body.tool_choice == "auto" else None
    ids = encode_prompt(policy.tokenizer, messages, tools=tools)
    if tools and ids == encode_prompt(policy.tokenizer, messages):
        raise PrismError("this model's chat template ignores tools; describe them in a system message instead")
    return ids


def _prompts(policy: PolicyWeights, body: ChatBody | CompletionBody) -> list[list[int]]:
    if isinstance(body, ChatBody):
        return [_chat_prompt(policy, body)]
    several = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    prompts: Any = body.prompt if several else [body.prompt]
    if len(prompts) * body.n > MAX_CHOICES:
        raise PrismError(f"prompts × n must be at most {MAX_CHOICES}, got {len(prompts) * body.n}")
    return [encode_text(policy.tokenizer, prompt) if isinstance(prompt, str) else prompt for prompt in prompts]


def to_requests(engine: Engine, body: ChatBody | CompletionBody, max_model_len: int) -> list[Request]:
    """One per choice, each checked, so that nothing a client sends can fail inside the engine."""
    coefficients = engine.policy.config.coefficients(body.weights, body.gamma, body.strength)
    requests: list[Request] = []
    for ids in _prompts(engine.policy, body):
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
            skip_special_tokens=body.skip_special_tokens,
            ignore_eos=body.ignore_eos,
            top_logprobs=body.top_logprobs if isinstance(body, ChatBody) else body.logprobs or 0,
            explain=body.explain,
        )
        for _ in range(body.n):
            requests.append(Request(tuple(ids), coefficients, for_row(sampling, len(requests))))
        engine.check(requests[-1])
    return requests
