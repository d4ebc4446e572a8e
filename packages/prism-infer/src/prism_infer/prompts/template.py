"""Running a model's chat template."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase

from prism_infer.errors import PrismError
from prism_infer.prompts.messages import Message

SAMPLE = "\N{SECTION SIGN}"  # text that no template writes

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_RESERVED = {"messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters}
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
    tokenizer: PreTrainedTokenizerBase,
    messages: list[Message],
    tools: Any = None,
    today: datetime | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> str:
    template = tokenizer.get_chat_template(tools=tools)
    if today:  # a template's arguments cannot be functions
        template = _CLOCK.sub(lambda call: repr(today.strftime(call[2])), template)
    if wants_parts(tokenizer):
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    continued = messages[-1]["role"] == "assistant"
    options = {"add_generation_prompt": not continued, "continue_final_message": continued, **(arguments or {})}
    return str(tokenizer.apply_chat_template(messages, tools=tools, chat_template=template, tokenize=False, **options))


def read_arguments(arguments: Any) -> dict[str, Any]:
    """A template's own variables, such as `enable_thinking`. Those that are null are left out."""
    if not (isinstance(arguments, Mapping | None) and all(str(name).isidentifier() for name in arguments or {})):
        raise PrismError(f"chat_template_kwargs must map the template's variables to values, got {arguments!r:.60}")
    if taken := [name for name in arguments or {} if name in _RESERVED or name.endswith("_token")]:
        raise PrismError(f"chat_template_kwargs cannot set {taken[0]!r}, which is no choice of the template's")
    return {name: value for name, value in (arguments or {}).items() if value is not None}


def is_rendered(tokenizer: PreTrainedTokenizerBase, text: str) -> bool:
    """Whether text opens as the template does, and has what it writes between a question and its reply."""
    opening, closing = _frame(tokenizer)
    return len(closing) > 3 and closing in text and text.removeprefix(tokenizer.bos_token or "").startswith(opening)


@per_template
def _frame(tokenizer: PreTrainedTokenizerBase) -> tuple[str, str]:
    before, _, after = render(tokenizer, [{"role": "user", "content": SAMPLE}]).rpartition(SAMPLE)
    first_mark = re.match(r"[<\[][^>\]]*[>\]]|", before.removeprefix(tokenizer.bos_token or ""))
    return first_mark[0] if first_mark else "", after.partition("<think")[0].strip()


@per_template
def wants_parts(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Some multimodal models' templates show nothing of a message whose content is a string."""
    return not _shows(tokenizer, SAMPLE) and _shows(tokenizer, [{"type": "text", "text": SAMPLE}])


def _shows(tokenizer: PreTrainedTokenizerBase, content: Any) -> bool:
    with suppress(Exception):
        return SAMPLE in tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    return False
