"""Turning a growing list of tokens into text that is safe to stream."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase


class TextStream:
    """Holds back half-finished characters and anything that may turn out to begin a stop string."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, stop: Sequence[str], skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer.backend_tokenizer
        self._stop, self._skip_special_tokens = stop, skip_special_tokens
        self._decoder = DecodeStream(skip_special_tokens=skip_special_tokens)
        self._held = max(map(len, stop), default=1) - 1
        self._ids: list[int] = []
        self._text = ""
        self.stopped = False

    def push(self, token: int) -> None:
        self._ids.append(token)
        start = max(0, len(self._text) - self._held)
        self._text += self._decoder.step(self._tokenizer, token) or ""
        if found := [at for stop in self._stop if (at := self._text.find(stop, start)) >= 0]:
            self._text, self.stopped = self._text[: min(found)], True

    def text(self, *, final: bool) -> str:
        if self.stopped:
            return self._text
        if final:
            return self._tokenizer.decode(self._ids, skip_special_tokens=self._skip_special_tokens)
        return self._text[: max(0, len(self._text) - self._held)]
