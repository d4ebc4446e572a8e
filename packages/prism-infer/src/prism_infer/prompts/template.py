"""Running a model's chat template."""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase

from prism_infer.prompts.messages import Message

SAMPLE = "\N{SECTION SIGN}"  # text that no template writes

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_WANTS_PARTS: WeakKeyDictionary[PreTrainedTokenizerBase, bool] = WeakKeyDictionary()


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


def _wants_parts(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Some multimodal models' templates show nothing of a message whose content is a string."""
    if tokenizer not in _WANTS_PARTS:
        as_text, as_parts = (_shows(tokenizer, content) for content in (SAMPLE, [{"type": "text", "text": SAMPLE}]))
        _WANTS_PARTS[tokenizer] = as_parts and not as_text
    return _WANTS_PARTS[tokenizer]


def _shows(tokenizer: PreTrainedTokenizerBase, content: Any) -> bool:
    with suppress(Exception):
        return SAMPLE in tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    return False
