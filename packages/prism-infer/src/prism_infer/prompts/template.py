"""Running a model's chat template."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase

from prism_infer.prompts.messages import Message

SAMPLE = "\N{SECTION SIGN}"  # text that no template writes

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_T = TypeVar("_T")


def per_template(compute: Callable[[PreTrainedTokenizerBase], _T]) -> Callable[[PreTrainedTokenizerBase], _T]:
    """Remember a result for as long as the tokenizer lives and keeps its template."""
    known: WeakKeyDictionary[PreTrainedTokenizerBase, tuple[Any, _T]] = WeakKeyDictionary()

    def remembered(tokenizer: PreTrainedTokenizerBase) -> _T:
        if tokenizer not in known or known[tokenizer][0] != tokenizer.chat_template:
            known[tokenizer] = tokenizer.chat_template, compute(tokenizer)
        return known[tokenizer][1]

    return remembered


def render(
    tokenizer: PreTrainedTokenizerBase, messages: list[Message], tools: Any = None, today: datetime | None = None
) -> str:
    template = tokenizer.get_chat_template(tools=tools)
    if today:  # a template's arguments cannot be functions
        template = _CLOCK.sub(lambda call: repr(today.strftime(call[2])), template)
    if _wants_parts(tokenizer):
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    continued = messages[-1]["role"] == "assistant"
    options = {"add_generation_prompt": not continued, "continue_final_message": continued}
    return str(tokenizer.apply_chat_template(messages, tools=tools, chat_template=template, tokenize=False, **options))


@per_template
def _wants_parts(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Some multimodal models' templates show nothing of a message whose content is a string."""
    return not _shows(tokenizer, SAMPLE) and _shows(tokenizer, [{"type": "text", "text": SAMPLE}])


def _shows(tokenizer: PreTrainedTokenizerBase, content: Any) -> bool:
    with suppress(Exception):
        return SAMPLE in tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    return False
