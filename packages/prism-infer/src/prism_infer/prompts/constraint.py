"""Keeping a reply to a grammar, with llguidance. A thought before the reply is left free."""

import threading
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from transformers import PreTrainedTokenizerBase

from prism_infer.errors import PrismError
from prism_infer.prompts.vocabulary import Vocabulary

_LIMITS = LLParserLimits(verbose_errors=False)


class Grammars:
    """Compiles grammars for one tokenizer. Its own table of the tokens takes a second to build, on first use."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocabulary: Vocabulary, stop_ids: tuple[int, ...]) -> None:
        self._tokenizer, self.vocabulary = tokenizer, vocabulary
        self.stop_ids = [token for token in stop_ids if token < vocabulary.size]
        self._table: LLTokenizer | None = None
        self._lock = threading.Lock()

    @property
    def table(self) -> LLTokenizer:
        if not self.stop_ids:
            raise PrismError("this model has no end-of-sequence token, so a constrained reply could not end")
        with self._lock:
            self._table = self._table or from_tokenizer(self._tokenizer, self.vocabulary.size, self.stop_ids)
        return self._table

    def token_of(self, text: str) -> int | None:
        return self._tokenizer.backend_tokenizer.token_to_id(text)

    def spell(self, tag: str) -> str:
        """Text in a grammar never matches a special token, which goes by its id."""
        token = self.token_of(tag)
        return f"<[{token}]>" if token is not None and self.table.is_special_token(token) else f'"{tag}"'

    def constraint(self, grammar: str, *, opened: str, may_think: bool) -> "Constraint":
        """`grammar` has a rule `reply`. `opened` is the tag of a thought that the prompt began, or nothing."""
        opener = self.token_of("<think>") if may_think and not opened else None
        gap = "/\\n{1,2}/?" if opened or opener is not None else '" "?' * self.vocabulary.pads_first_word
        matcher = LLMatcher(self.table, f"start: {gap} reply\n{grammar}", log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some faults only show here
        if matcher.is_error():
            raise PrismError(f"cannot use the schema: {_brief(matcher.get_error())}")
        closer = opened.strip().replace("<", "</") or "</think>"
        return Constraint(self, matcher, thinking=bool(opened), opener=opener, closer=closer.encode())


@dataclass(frozen=True, eq=False)
class Constraint:
    """Args:
    thinking: the reply starts inside a thought.
    opener: the token with which it may start one instead.
    """

    grammars: Grammars
    matcher: LLMatcher
    thinking: bool
    opener: int | None
    closer: bytes

    def guide(self) -> "Guide":
        return Guide(self)


class Guide:
    """A constraint's state in one completion."""

    def __init__(self, constraint: Constraint) -> None:
        self._grammars, self._closer = constraint.grammars, constraint.closer
        self._matcher, self._thinking, self._opener = (
            constraint.matcher.deep_copy(),
            constraint.thinking,
            constraint.opener,
        )
        self._recent = b""  # of the thought

    def allowed(self) -> np.ndarray:
        """For the next token. -> [V] of bool."""
        size = self._grammars.vocabulary.size
        if self._thinking:
            allowed = np.ones(size, dtype=bool)
            allowed[self._grammars.stop_ids] = False
            return allowed
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        allowed = np.unpackbits(bits, count=size, bitorder="little").view(bool)
        if self._opener is not None:
            allowed[self._opener] = True
        return allowed

    def advance(self, token: int) -> str | None:
        """Returns what went wrong, if the grammar has outgrown its limits."""
        opens, self._opener = token == self._opener, None
        if self._thinking or opens:
            self._recent = self._recent[-len(self._closer) :] + self._grammars.vocabulary.bytes_of(token)
            self._thinking = self._closer not in self._recent
        elif not self._matcher.consume_token(token):
            return _brief(self._matcher.get_error())
        return None


def _brief(error: str) -> str:
    return error.strip().partition("\n")[0][:200]
