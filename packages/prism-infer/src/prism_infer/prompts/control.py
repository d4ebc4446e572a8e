"""Keeping a message's text from spelling the tokens that mark turns.

Before the template runs, each such spelling in the messages is swapped for a mark. Afterwards the swap is turned
round: the messages get their text back, and the template's own control tokens become the marks. A copy of the
tokenizer, which knows the marks and not the spellings, then encodes the whole.
"""

import json
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

from prism_infer.errors import PrismError

_TURNS = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]


def _rendered(tokenizer: PreTrainedTokenizerBase, turns: slice, *, reply: bool) -> str:
    with suppress(Exception):  # some templates refuse a system message
        return str(tokenizer.apply_chat_template(_TURNS[turns], tokenize=False, add_generation_prompt=reply))
    return ""


def _control_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, AddedToken]:
    """Special tokens, and any others that the template writes. Pairs such as `<think>`, `</think>` belong in text."""
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    spellings = {token.content for token in added.values()}
    asking = "".join(_rendered(tokenizer, slice(start, 2), reply=False) for start in (0, 1))
    chatting = asking + _rendered(tokenizer, slice(1, None), reply=True)

    def controls(token: AddedToken) -> bool:
        text, tag = token.content, re.fullmatch(r"</?(\w+)>", token.content)
        if text in (tokenizer.bos_token, tokenizer.eos_token):
            return True
        if tag and {f"<{tag[1]}>", f"</{tag[1]}>"} <= spellings and text not in asking:
            return False
        return bool(token.special or (text in chatting and re.fullmatch(r"[^\w\s].*\w.*", text)))

    return {number: token for number, token in added.items() if controls(token)}


class ControlTokens:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        tokenizer("")  # this turns off any truncation or padding that tokenizer.json asks for
        self._backend, self._tokens = tokenizer.backend_tokenizer, _control_tokens(tokenizer)
        self._unknown = tokenizer.unk_token_id
        self._nonce = secrets.token_hex(8)  # so that no text holds a mark by chance or by design
        self._marks = {token.content: f"@{self._nonce}{number}@" for number, token in self._tokens.items()}
        self._spellings = {mark: spelling for spelling, mark in self._marks.items()}
        self._spelt = re.compile("|".join(map(re.escape, sorted(self._marks, key=len, reverse=True))) or "(?!)")

    def shield(self, value: Any) -> Any:
        """`value`, with every spelling in its strings swapped for a mark."""
        if isinstance(value, str):
            return self._spelt.sub(lambda found: self._marks[found[0]], value)
        if isinstance(value, Mapping):
            return {self.shield(name): self.shield(item) for name, item in value.items()}
        return [self.shield(item) for item in value] if isinstance(value, list | tuple) else value

    def encode(self, text: str) -> list[int]:
        """The ids of text that a template has rendered from shielded messages."""
        if self._nonce not in text:
            return list(self._backend.encode(text, add_special_tokens=False).ids)
        parts = re.split(f"(@{self._nonce}\\d+@)", text)
        swapped = "".join(self._spellings.get(part) or self.shield(part) for part in parts)
        backend, originals = self._marking
        ids = backend.encode(swapped, add_special_tokens=False).ids
        if spelt := [self._tokens[token].content for token in ids if token in self._tokens and token != self._unknown]:
            raise PrismError(f"this tokenizer cannot write {spelt[0]!r} as plain text; take it out of the message")
        return [originals.get(token, token) for token in ids]

    @cached_property
    def _marking(self) -> tuple[Tokenizer, dict[int, int]]:
        """The copy of the tokenizer, and the id that each mark's stands for."""
        fields = json.loads(self._backend.to_str())
        for entry in fields["added_tokens"]:
            entry["special"] = entry["id"] in self._tokens
        backend = Tokenizer.from_str(json.dumps(fields))
        backend.encode_special_tokens = True  # as plain text
        marks = {self._marks[token.content]: (number, token) for number, token in self._tokens.items()}
        backend.add_tokens(
            [AddedToken(mark, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False) for mark, (_, t) in marks.items()]
        )
        ids = backend.get_vocab()
        return backend, {ids[mark]: number for mark, (number, _) in marks.items()}
