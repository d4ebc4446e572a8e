"""Telling a reply's thought from what follows it, as the text grows."""

import re
from typing import NamedTuple

from prism_infer.prompts.text import THOUGHT_NAMES, THOUGHT_TAG

_THOUGHT = re.compile(rf"\s*{THOUGHT_TAG}")


class Split(NamedTuple):
    """Each part only ever grows with the text."""

    written: str  # the thought as it stands, with its tags
    thought: str  # without them
    rest: str


def without_partial(text: str, tag: str) -> str:
    """Less any ending that may turn out to begin `tag`."""
    held = next((size for size in range(len(tag) - 1, 0, -1) if text.endswith(tag[:size])), 0)
    return text[: len(text) - held]


def split_thought(text: str, opening: str, *, final: bool) -> Split:
    """`opening` is a thought's tag in the prompt. A thought that is not closed is all of the text."""
    if not (started := _THOUGHT.match(opening or text)):
        undecided = not final and any(f"<{name}>".startswith(text.lstrip()) for name in THOUGHT_NAMES)
        return Split("", "", "" if undecided else text)
    written, closing, rest = text.partition(tag := f"</{started[1]}>")
    thought = written if opening else written[started.end() :]
    return Split(written + closing, (thought if closing or final else without_partial(thought, tag)).strip(), rest)
