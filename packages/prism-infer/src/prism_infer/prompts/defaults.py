"""Writing a system prompt and template arguments into a chat template, as its defaults.

The template is saved with a policy and its exports, so every engine then prompts the model as it was trained.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from prism_infer.errors import PrismError, blame
from prism_infer.prompts.encoding import control_of, encode_prompt
from prism_infer.prompts.template import SAMPLE, read_arguments, render, wants_parts


def set_template(
    tokenizer: PreTrainedTokenizerBase,
    template: str | None = None,
    system_prompt: str | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> None:
    """`template` is Jinja, or a file of it. A prompt's own system message and arguments win."""
    if template is not None:
        with blame(f"chat_template must be Jinja or a file of it, and {template!r:.60} is neither"):
            tokenizer.chat_template = template if "{" in template else Path(template).read_text(encoding="utf-8-sig")
        encode_prompt(tokenizer, SAMPLE)  # so that a broken one fails here
    if not (arguments := read_arguments(arguments)) and system_prompt is None:
        return
    if not tokenizer.chat_template:
        raise PrismError("this model has no chat template for a system prompt or arguments; set chat_template")
    if control_of(tokenizer).shield([system_prompt, arguments]) != [system_prompt, arguments]:
        raise PrismError("system_prompt or chat_template_kwargs spells one of the template's control tokens; remove it")
    lines = []
    for name, value in arguments.items():
        if not re.search(rf"\b{name}\b", str(tokenizer.chat_template)):
            raise PrismError(f"this model's chat template never reads {name!r}; take it out of chat_template_kwargs")
        lines.append(_when(f"{name} is not defined", f"{name} = {_literal(value)}"))
    if system_prompt is not None:
        content = [{"type": "text", "text": system_prompt}] if wants_parts(tokenizer) else system_prompt
        first = _literal([{"role": "system", "content": content}])
        lines.append(_when("messages[0]['role'] != 'system'", f"messages = {first} + messages"))
    own, preamble = tokenizer.chat_template, "".join(lines)
    tokenizer.chat_template = preamble + own if isinstance(own, str) else {k: preamble + v for k, v in own.items()}
    with blame("this model's chat template cannot show a system prompt"):
        if system_prompt and system_prompt.strip() not in render(tokenizer, [{"role": "user", "content": SAMPLE}]):
            raise ValueError("it drops or rewrites it")


def _when(condition: str, assignment: str) -> str:
    """A line that prints nothing."""
    return "{% if " + condition + " %}{% set " + assignment + " %}{% endif %}\n"


def _literal(value: Any) -> str:
    """Jinja reads JSON, but for null."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(name)}: {_literal(item)}" for name, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
