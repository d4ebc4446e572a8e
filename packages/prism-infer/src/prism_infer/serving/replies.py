"""From a job's progress to OpenAI's reply objects."""

import time
import uuid
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from prism_infer.engine.asking import calls_are_bare
from prism_infer.engine.request import Request
from prism_infer.policy.weights import PolicyWeights
from prism_infer.prompts.grammar import format_grammar
from prism_infer.prompts.text import TextStream, opened_thought
from prism_infer.serving.schemas import ChatBody, CompletionBody
from prism_infer.serving.thoughts import split_thought
from prism_infer.serving.tool_calls import CallReader
from prism_infer.serving.worker import Progress

Json = dict[str, Any]


class _Choice:
    """Turns progress into what has not been sent yet. A whole reply is the case of nothing sent."""

    def __init__(self, index: int, body: ChatBody | CompletionBody, request: Request, policy: PolicyWeights) -> None:
        self._index, self._body, self._vocabulary = index, body, policy.vocabulary
        self._opening = opened_thought(policy.vocabulary, request.prompt_ids)
        self._pieces = TextStream(policy.vocabulary, skip_special_tokens=False, new_turn=request.new_turn)
        self._hidden = policy.vocabulary.special if request.sampling.skip_special_tokens else frozenset()
        self._hidden |= {*body.stop_token_ids, *(() if body.ignore_eos else policy.config.stop_token_ids)}
        # What `response_format` asks for is content, whatever its strings hold.
        tools = body.asking.offered(policy) if isinstance(body, ChatBody) else []
        self._calls = (
            CallReader(tools, calls_are_bare(policy)) if tools and not format_grammar(body.response_format) else None
        )
        self._sent_chars = self._sent_thought = self._offset = self.sent_tokens = 0

    def advance(self, progress: Progress) -> Json:
        body, reason = self._body, progress.finish_reason
        thought, text, calls = self._parts(progress) if isinstance(body, ChatBody) else ("", progress.text, [])
        fresh, fresh_thought, first = text[self._sent_chars :], thought[self._sent_thought :], self.sent_tokens == 0
        choice: Json = {"index": self._index, "finish_reason": "tool_calls" if calls and reason == "stop" else reason}
        choice |= self._token_fields(progress, range(self.sent_tokens, progress.tokens))
        self._sent_chars, self._sent_thought, self.sent_tokens = len(text), len(thought), progress.tokens
        if isinstance(body, CompletionBody):
            return choice | {"text": fresh}
        message: Json = ({"role": "assistant"} if first else {}) | {"content": fresh or (None if calls else "")}
        if fresh_thought:  # clients know it by one name or the other
            message["reasoning"] = message["reasoning_content"] = fresh_thought
        if calls:
            calls = calls if body.parallel_tool_calls else calls[:1]
            message["tool_calls"] = [call | {"index": i} for i, call in enumerate(calls)] if body.stream else calls
        return choice | {"delta" if body.stream else "message": message}

    def _parts(self, progress: Progress) -> tuple[str, str, list[Json]]:
        """A chat's thought, content and calls so far."""
        final, separate = progress.finish_reason is not None, getattr(self._body, "separate_reasoning", False)
        if not (separate or self._calls):
            return "", progress.text, []
        written, thought, rest = split_thought(progress.text, self._opening, final=final)
        rest, calls = rest.lstrip() if written and separate else rest, list[Json]()
        if self._calls:
            rest, calls = self._calls.split(rest) if final else (self._calls.before_calls(rest), [])
        return (thought, rest, calls) if separate else ("", written + rest, calls)

    def _token_fields(self, progress: Progress, positions: range) -> Json:
        body, completion = self._body, progress.completion
        wanted = body.logprobs if isinstance(body, ChatBody) else body.logprobs is not None
        fields: Json = {"logprobs": None}
        if not (wanted or body.explain):
            return fields
        # A character that spans tokens goes with the last of them, so that the pieces add up to the text.
        tokens, spelling = [completion.token_ids[i] for i in positions], self._vocabulary.spelling
        pieces = [self._pieces.push(token) for token in tokens]
        logprobs = [completion.logprobs[i] for i in positions]
        tops = [list(completion.top_logprobs[i].items()) if completion.top_logprobs else [] for i in positions]
        if body.explain:
            fields["explain"] = [
                {
                    "token": piece,
                    "shown": completion.token_ids[i] not in self._hidden,
                    "logprob": completion.logprobs[i],
                    "branches": completion.branch_logprobs[i],
                }
                for piece, i in zip(pieces, positions, strict=True)
            ]
        if wanted and isinstance(body, ChatBody):
            fields["logprobs"] = {
                "content": [
                    self._entry(token, logprob) | {"top_logprobs": [self._entry(*pair) for pair in top]}
                    for token, logprob, top in zip(tokens, logprobs, tops, strict=True)
                ]
            }
        elif wanted:
            *offsets, self._offset = accumulate(map(len, pieces), initial=self._offset)
            # Where two tokens read alike, the likelier stays.
            tables = [{spelling(token): logprob for token, logprob in reversed(top)} for top in tops]
            fields["logprobs"] = {
                "tokens": list(map(spelling, tokens)),
                "token_logprobs": logprobs,
                "top_logprobs": tables,
                "text_offset": offsets,
            }
        return fields

    def _entry(self, token: int, logprob: float) -> Json:
        vocabulary = self._vocabulary
        return {"token": vocabulary.spelling(token), "logprob": logprob, "bytes": list(vocabulary.bytes_of(token))}


class Reply:
    def __init__(
        self,
        steering: Json,
        body: ChatBody | CompletionBody,
        requests: Sequence[Request],
        policy: PolicyWeights,
    ) -> None:
        chat = isinstance(body, ChatBody)
        self._choices = [_Choice(index, body, request, policy) for index, request in enumerate(requests)]
        self._prompt_tokens = sum(len(request.prompt_ids) for request in requests[:: body.n])
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": ("chat.completion.chunk" if body.stream else "chat.completion") if chat else "text_completion",
            "created": int(time.time()),
            **steering,
        }

    def is_complete(self, progress: Mapping[int, Progress]) -> bool:
        return len(progress) == len(self._choices) and all(item.finish_reason for item in progress.values())

    def news(self, progress: Mapping[int, Progress]) -> list[Json]:
        return [
            self._choices[index].advance(item)
            for index, item in sorted(progress.items())
            if item.tokens > self._choices[index].sent_tokens
        ]

    def wrap(self, choices: list[Json], *, usage: bool) -> Json:
        made = sum(choice.sent_tokens for choice in self._choices)
        counts = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": made,
            "total_tokens": self._prompt_tokens + made,
        }
        return self._head | {"choices": choices} | ({"usage": counts} if usage else {})
