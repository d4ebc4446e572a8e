"""From a job's progress to OpenAI's reply objects."""

import time
import uuid
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from prism_infer.engine.request import Request
from prism_infer.prompts.text import TextStream, opened_thought
from prism_infer.prompts.vocabulary import Vocabulary
from prism_infer.serving.schemas import ChatBody, CompletionBody
from prism_infer.serving.tool_calls import before_calls, split_calls
from prism_infer.serving.worker import Progress

Json = dict[str, Any]


class _Choice:
    """Turns progress into what has not been sent yet. A whole reply is the case of nothing sent."""

    def __init__(self, index: int, body: ChatBody | CompletionBody, request: Request, vocabulary: Vocabulary) -> None:
        self._index, self._body, self._vocabulary = index, body, vocabulary
        self._opening = opened_thought(vocabulary, request.prompt_ids)
        self._pieces = TextStream(vocabulary, skip_special_tokens=False, new_turn=request.new_turn)
        self._sent_chars = self._offset = self.sent_tokens = 0

    def advance(self, progress: Progress) -> Json:
        body, text, reason = self._body, progress.text, progress.finish_reason
        calls: list[Json] = []
        if isinstance(body, ChatBody) and body.active_tools:
            text, calls = split_calls(text, self._opening) if reason else (before_calls(text, self._opening), [])
        fresh, first = text[self._sent_chars :], self.sent_tokens == 0
        choice: Json = {"index": self._index, "finish_reason": "tool_calls" if calls and reason == "stop" else reason}
        choice |= self._token_fields(progress, range(self.sent_tokens, progress.tokens))
        self._sent_chars, self.sent_tokens = len(text), progress.tokens
        if isinstance(body, CompletionBody):
            return choice | {"text": fresh}
        message: Json = ({"role": "assistant"} if first else {}) | {"content": fresh or (None if calls else "")}
        if calls:
            message["tool_calls"] = [call | {"index": i} for i, call in enumerate(calls)] if body.stream else calls
        return choice | {"delta" if body.stream else "message": message}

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
                {"token": piece, "logprob": completion.logprobs[i], "branches": completion.branch_logprobs[i]}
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
        name: str,
        body: ChatBody | CompletionBody,
        requests: Sequence[Request],
        vocabulary: Vocabulary,
    ) -> None:
        chat = isinstance(body, ChatBody)
        self._choices = [_Choice(index, body, request, vocabulary) for index, request in enumerate(requests)]
        self._prompt_tokens = sum(len(request.prompt_ids) for request in requests[:: body.n])
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": ("chat.completion.chunk" if body.stream else "chat.completion") if chat else "text_completion",
            "created": int(time.time()),
            "model": name,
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
