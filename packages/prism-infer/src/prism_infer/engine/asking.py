"""From a prompt and its options to a request, for `generate`, batch files and the server alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prism_infer.engine.request import Request, Sampling
from prism_infer.errors import PrismError
from prism_infer.policy.weights import PolicyWeights
from prism_infer.prompts.constraint import Constraint
from prism_infer.prompts.encoding import encode_prompt, starts_turn
from prism_infer.prompts.grammar import OPEN_CALL, calls_grammar, forced_functions, format_grammar
from prism_infer.prompts.messages import Prompt, Tools, read_tools
from prism_infer.prompts.text import opened_thought

_CLOSING_TOKENS = 16  # enough for a thought's closing tag, a byte to a token


@dataclass(frozen=True, kw_only=True)
class Asking:
    """What shapes a prompt, and what its reply must be. The names are those of OpenAI's API and vLLM's."""

    tools: Tools = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    response_format: Mapping[str, Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    raw_prompts: bool | None = None

    def offered(self, policy: PolicyWeights) -> list[dict[str, Any]]:
        """The tools that the prompt shows: its own, or else those that the policy trained with."""
        if self.tool_choice == "none":
            return []
        return read_tools(policy.config.tools if self.tools is None else self.tools) or []

    def request(
        self, policy: PolicyWeights, prompt: Prompt, coefficients: tuple[float, ...], sampling: Sampling
    ) -> Request:
        raw = policy.config.raw_prompts if self.raw_prompts is None else self.raw_prompts
        tokenizer, tools = policy.tokenizer, self.offered(policy)
        ids = tuple(encode_prompt(tokenizer, prompt, tools=tools, arguments=self.chat_template_kwargs, raw=raw))
        new_turn = starts_turn(tokenizer, prompt, raw)
        return Request(ids, coefficients, sampling, new_turn, self.constraint(policy, ids, new_turn=new_turn))

    def constraint(self, policy: PolicyWeights, ids: tuple[int, ...], *, new_turn: bool) -> Constraint | None:
        template, grammar = str(policy.tokenizer.chat_template), format_grammar(self.response_format)
        if functions := forced_functions(self.offered(policy), self.tool_choice):
            if grammar:
                raise PrismError("give either response_format or a tool_choice that forces a call")
            several = self.parallel_tool_calls and self.tool_choice == "required"
            grammar = calls_grammar(
                functions, policy.grammars.spell, tagged=not calls_are_bare(policy), several=several
            )
        if grammar is None:
            return None
        ending = b"".join(map(policy.vocabulary.bytes_of, ids[-_CLOSING_TOKENS:]))
        may_think = new_turn and "<think>" in template and b"</think>" not in ending
        return policy.grammars.constraint(grammar, opened=opened_thought(policy.vocabulary, ids), may_think=may_think)


def calls_are_bare(policy: PolicyWeights) -> bool:
    """Whether the model writes a call as JSON with no tags around it, as Llama 3 does."""
    template = str(policy.tokenizer.chat_template)
    return "ipython" in template and OPEN_CALL not in template
