"""The bytes that each token stands for."""

import json
import re
from functools import cached_property

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from prism_infer.errors import PrismError

_BYTE_OF_SYMBOL = {symbol: bytes([byte]) for byte, symbol in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    """A tokenizer's own `decode` depends on what surrounds a token. Here a token always has the same bytes."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise PrismError(f"a {type(tokenizer).__name__} is not supported; use a model that has a tokenizer.json")
        self._backend = backend = tokenizer.backend_tokenizer
        added = backend.get_added_tokens_decoder()
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        self.size: int = max(backend.get_vocab().values()) + 1  # a model may pad its head beyond this
        description = json.loads(backend.decoder.__getstate__()) if backend.decoder else {"type": None}
        self._steps = {step["type"] for step in description.get("decoders", [description])}
        self._known = {token: entry.content.encode() for token, entry in added.items() if "ByteLevel" in self._steps}

    def bytes_of(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._spell(self._backend.id_to_token(token) or "")
        return self._known[token]

    def has_special(self, text: str) -> bool:
        return self._backend.token_to_id(text) in self.special

    def spelling(self, token: int) -> str:
        """A lone token as text, with any part of a character escaped."""
        return self.bytes_of(token).decode(errors="backslashreplace")

    @cached_property
    def pads_first_word(self) -> bool:
        """Whether text that starts a turn has a space put before it, as under SentencePiece."""
        ids = self._backend.encode("a", add_special_tokens=False).ids
        return b"".join(map(self.bytes_of, ids)).startswith(b" ") and not self._backend.decode(ids).startswith(" ")

    def _spell(self, symbol: str) -> bytes:
        if "ByteLevel" in self._steps:
            return b"".join(_BYTE_OF_SYMBOL.get(character) or character.encode() for character in symbol)
        if "ByteFallback" in self._steps and (byte := _BYTE_TOKEN.fullmatch(symbol)):
            return bytes.fromhex(byte[1])
        # Between two letters, since decoders treat a text's first and last token apart.
        decode = self._backend.decoder.decode if self._backend.decoder else " ".join
        return str(decode(["a", symbol, "a"])[1:].removesuffix(decode(["a", "a"])[1:])).encode()
