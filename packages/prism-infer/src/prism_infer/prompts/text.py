"""The one path from token ids to text."""

import codecs
import re
from collections.abc import Sequence

from prism_infer.prompts.vocabulary import Vocabulary

THOUGHT_NAMES = ("think", "thinking", "thought", "reasoning")
THOUGHT_TAG = f"<({'|'.join(THOUGHT_NAMES)})>"

_OPEN_THOUGHT = re.compile(rf"{THOUGHT_TAG}\s*\Z")
_OPENING_TOKENS = 16  # enough for such a tag, a byte to a token


class TextStream:
    """Holds back half-finished characters and anything that may turn out to begin a stop string.

    Bytes that are no character become U+FFFD. A stop string may hold special tokens, even if they are skipped.

    Args:
        new_turn: the text begins a reply, and does not continue the prompt's text.
    """

    def __init__(
        self, vocabulary: Vocabulary, *, stop: Sequence[str] = (), skip_special_tokens: bool, new_turn: bool = False
    ) -> None:
        self._vocabulary, self._stop = vocabulary, stop
        self._hidden = vocabulary.special if skip_special_tokens else frozenset()
        self._padded = new_turn and vocabulary.pads_first_word
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = max(map(len, stop), default=1) - 1
        self._recent: list[tuple[str, bool]] = []  # the last characters, and whether each is shown
        self._text = ""
        self.stopped = False

    def push(self, token: int) -> str:
        """Returns the characters that the token completes."""
        data = self._vocabulary.bytes_of(token)
        if token in self._hidden:
            return self._add(data.decode(errors="replace"), shown=False)
        if self._padded:
            data, self._padded = data.removeprefix(b" "), False
        return self._add(self._decoder.decode(data), shown=True)

    def text(self, *, final: bool) -> str:
        if final and not self.stopped:
            self._add(self._decoder.decode(b"", final=True), shown=True)
        return self._text if final or self.stopped else self._text[: max(0, len(self._text) - self._held)]

    def _add(self, piece: str, *, shown: bool) -> str:
        start, visible = max(0, len(self._text) - self._held), piece if shown else ""
        self._text += visible
        if self._stop:
            recent = self._recent + [(character, shown) for character in piece]
            written = "".join(character for character, _ in recent)
            ends = [at for stop in self._stop if (at := self._text.find(stop, start)) >= 0]
            for at in (at for stop in self._stop if (at := written.find(stop)) >= 0):
                ends.append(len(self._text) - sum(is_shown for _, is_shown in recent[at:]))
            if ends:
                self._text, self.stopped = self._text[: min(ends)], True
            self._recent = recent[max(0, len(recent) - self._held) :]
        return visible


def opened_thought(vocabulary: Vocabulary, prompt_ids: Sequence[int]) -> str:
    """The tag, such as `<think>`, with which a prompt opens the reply's thought; or nothing."""
    ending = b"".join(map(vocabulary.bytes_of, prompt_ids[-_OPENING_TOKENS:])).decode(errors="replace")
    return found[0] if (found := _OPEN_THOUGHT.search(ending)) else ""
