"""`Policy`: a policy's weights, with the calls that decode them."""

from collections.abc import Mapping, Sequence
from typing import Any

from prism_infer.engine.asking import Asking
from prism_infer.engine.checks import check_request
from prism_infer.engine.engine import Engine
from prism_infer.engine.request import DEFAULT_BATCH_SIZE, Completion, Request, Sampling, for_row
from prism_infer.errors import PrismError
from prism_infer.policy.config import Weights
from prism_infer.policy.weights import PolicyWeights
from prism_infer.prompts.messages import Prompt, Tools

Arguments = Mapping[str, Any] | None
PerPrompt = float | Sequence[float | None] | None


class Policy(PolicyWeights):
    """Load one with `from_pretrained` or `from_base`, and call `generate`."""

    def requests(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        *,
        weights: Weights | Sequence[Weights] = None,
        gamma: PerPrompt = None,
        strength: PerPrompt = None,
        tools: Tools | Sequence[Tools] = None,
        chat_template_kwargs: Arguments | Sequence[Arguments] = None,
        **asking: Any,
    ) -> list[Request]:
        """Encode and check prompts. Each gets its own seed, from the given one and its place in the list.

        The other arguments are those of `generate`.
        """
        if isinstance(prompts, str | Mapping) or any(isinstance(prompt, Mapping) for prompt in prompts):
            raise PrismError("prompts must be a list of prompts; wrap a single string or conversation in a list")
        given = {"weights": weights, "gamma": gamma, "strength": strength}
        steering = [_per_prompt(name, value, len(prompts)) for name, value in given.items()]
        shared = isinstance(tools, Sequence) and all(isinstance(tool, Mapping) for tool in tools)
        own_tools: Sequence[Any] = [tools] * len(prompts) if shared else _per_prompt("tools", tools, len(prompts))
        arguments, requests = _per_prompt("chat_template_kwargs", chat_template_kwargs, len(prompts)), []
        for index, prompt in enumerate(prompts):
            try:
                own = Asking(tools=own_tools[index], chat_template_kwargs=arguments[index], **asking)
                coefficients = self.config.coefficients(*(values[index] for values in steering))
                request = own.request(self, prompt, coefficients, for_row(sampling, index))
                check_request(self, request)
            except PrismError as error:
                raise PrismError(f"prompt {index}: {error}" if len(prompts) > 1 else str(error)) from None
            requests.append(request)
        return requests

    def engine_for(
        self, requests: Sequence[Request], *, max_batch_size: int = DEFAULT_BATCH_SIZE, **options: Any
    ) -> Engine:
        """An `Engine` whose cache is no larger than `requests` need."""
        entries = max(request.cache_entries(self.config) for request in requests)
        return Engine(self, row_entries=entries, max_batch_size=min(max_batch_size, len(requests)), **options)

    def decode(self, requests: Sequence[Request], **engine_options: Any) -> list[Completion]:
        return list(self.engine_for(requests, **engine_options).in_order(requests)) if requests else []

    def generate(
        self,
        prompts: Sequence[Prompt],
        weights: Weights | Sequence[Weights] = None,
        *,
        gamma: PerPrompt = None,
        strength: PerPrompt = None,
        tools: Tools | Sequence[Tools] = None,
        chat_template_kwargs: Arguments | Sequence[Arguments] = None,
        response_format: Mapping[str, Any] | None = None,
        tool_choice: Any = None,
        raw_prompts: bool | None = None,
        max_batch_size: int = DEFAULT_BATCH_SIZE,
        kv_budget_gb: float | None = None,
        **sampling: Any,
    ) -> list[Completion]:
        """One completion per prompt.

        Args:
            weights: a weight for every reward, or a preset's name, or a list of those with one per prompt.
            gamma: the negative branch's weight, or one per prompt.
            strength: stretches the weights about the policy's default ones; or one per prompt.
            tools: OpenAI's list, for the chat template; or one list per prompt.
            chat_template_kwargs: the template's own variables; or one mapping per prompt.
            response_format, tool_choice: as at OpenAI; they constrain the reply.
            raw_prompts: strings are text as it stands, and not users' messages. By default as in training.
            sampling: the fields of `Sampling`, such as `max_new_tokens`, `temperature` and `seed`.
        """
        requests = self.requests(
            prompts,
            Sampling(**sampling),
            weights=weights,
            gamma=gamma,
            strength=strength,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            response_format=response_format,
            tool_choice=tool_choice,
            raw_prompts=raw_prompts,
        )
        return self.decode(requests, max_batch_size=max_batch_size, kv_budget_gb=kv_budget_gb)


def _per_prompt(name: str, value: Any, count: int) -> Sequence[Any]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise PrismError(f"{name} has {len(value)} entries for {count} prompts; give one, or one per prompt")
    return value
