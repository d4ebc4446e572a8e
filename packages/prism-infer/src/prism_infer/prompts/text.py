"""Turning a growing list of tokens into text that is safe to stream."""

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase

from prism_infer.engine.request import Sampling


class TextStream:
    """Holds back half-finished characters and anything that may turn out to begin a stop string."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, sampling: Sampling) -> None:
        self._tokenizer = tokenizer.backend_tokenizer
        self._sampling = sampling
        self._decoder = DecodeStream(skip_special_tokens=sampling.skip_special_tokens)
        self._held = max(map(len, sampling.stop), default=1) - 1
        self._ids: list[int] = []
        self._text = ""
        self.stopped = False

    def push(self, token: int) -> None:
        self._ids.append(token)
        start = max(0, len(self._text) - self._held)
        self._text += self._decoder.step(self._tokenizer, token) or ""
        if found := [at for stop in self._sampling.stop if (at := self._text.find(stop, start)) >= 0]:
            self._text, self.stopped = self._text[: min(found)], True

    def text(self, *, final: bool) -> str:
        if self.stopped:
            return self._text
        if final:
            return self._tokenizer.decode(self._ids, skip_special_tokens=self._sampling.skip_special_tokens)
        return self._text[: max(0, len(self._text) - self._held)]
