"""A prompt and its reply as the tokens that a reward model reads."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from prism_rewards.convention import content_text

Prompt = str | Sequence[Mapping[str, Any]]
Reads = Literal["chat", "pair", "completion"]

_PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}{}\N{OBJECT REPLACEMENT CHARACTER}"


class ModelInput(NamedTuple):
    fields: Mapping[str, list[int]]
    cut: Literal["prompt", "reply"] | None  # what lost tokens to the limit


@dataclass(frozen=True)
class Reader:
    """Text that spells a special token stays text, so that a reply cannot end its own turn and forge others."""

    tokenizer: Any
    reads: Reads
    max_length: int

    def read(self, prompt: Prompt, reply: str) -> ModelInput:
        """The oldest text goes first. The reply is cut only if it does not fit alone."""
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = [{**message, "content": content_text(message)} for message in given]
        if self.reads == "chat":
            return self._chat([*messages, {"role": "assistant", "content": reply}])
        context = "\n".join(message["content"] for message in messages if message["role"] != "system")
        return self._texts([context, reply] if self.reads == "pair" else [reply])

    def _texts(self, texts: list[str]) -> ModelInput:
        def encode(**options: Any) -> dict[str, list[int]]:
            # As a batch, because a lone empty second text is read as no pair at all.
            batch = self.tokenizer(*([text] for text in texts), split_special_tokens=True, verbose=False, **options)
            return {name: rows[0] for name, rows in batch.items()}

        whole = encode()
        if (excess := len(whole["input_ids"]) - self.max_length) <= 0:
            return ModelInput(whole, None)
        fits = len(texts) == 2 and excess < len(self._ids(texts[0], as_text=True))
        self.tokenizer.truncation_side = "left" if fits else "right"
        strategy = "only_first" if fits else "longest_first"
        return ModelInput(encode(truncation=strategy, max_length=self.max_length), "prompt" if fits else "reply")

    def _chat(self, messages: list[dict[str, Any]]) -> ModelInput:
        texts = [message["content"] for message in messages]
        hidden = [text for text in texts if self._ids(text, as_text=True) != self._ids(text) or _PLACEHOLDER[0] in text]
        shown = [
            {**message, "content": _PLACEHOLDER.format(hidden.index(text)) if text in hidden else text}
            for message, text in zip(messages, texts, strict=True)
        ]
        parts = re.split(_PLACEHOLDER.format(r"(\d+)"), self.tokenizer.apply_chat_template(shown, tokenize=False))
        ids: list[int] = []
        for index, part in enumerate(parts):
            ids += self._ids(hidden[int(part)], as_text=True) if index % 2 else self._ids(part)
        if len(ids) <= self.max_length:
            return ModelInput({"input_ids": ids}, None)
        fits = len(self._ids(texts[-1], as_text=True)) < self.max_length
        return ModelInput({"input_ids": ids[-self.max_length :]}, "prompt" if fits else "reply")

    def _ids(self, text: str, *, as_text: bool = False) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": as_text, "verbose": False}
        return list(self.tokenizer(text, **options)["input_ids"])
