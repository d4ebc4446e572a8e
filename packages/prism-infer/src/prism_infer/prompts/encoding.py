"""The one path from a prompt to token ids."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from prism_infer.errors import PrismError, blame
from prism_infer.prompts.control import ControlTokens
from prism_infer.prompts.messages import Prompt, Tools, read_messages, read_tools
from prism_infer.prompts.template import SAMPLE, is_rendered, per_template, read_arguments, render

RAW_PREFIX_LENGTH = 4

_ROLES = ("system", "user", "assistant", "tool")
control_of = per_template(ControlTokens)


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Text as it stands, with the tokenizer's opening token added unless the text has it already."""
    opened = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    with blame("cannot tokenize the prompt"):
        return list(tokenizer(text, add_special_tokens=not opened, verbose=False)["input_ids"])


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase,
    prompt: Prompt,
    *,
    tools: Tools = None,
    today: datetime | None = None,
    arguments: Mapping[str, Any] | None = None,
    raw: bool | None = None,
) -> list[int]:
    """A string is one user message, or raw text if the model has no chat template.

    A last message from the assistant is continued, as in TRL. A message's text never becomes a control token.

    Args:
        today: for templates that print the date. By default it is now.
        arguments: for the template.
        raw: a string is raw text. With None, one that the template has already rendered is refused.
    """
    messages, listed = read_messages(prompt), read_tools(tools)
    arguments, is_text = read_arguments(arguments), isinstance(prompt, str)
    if not tokenizer.chat_template and (listed or arguments or not is_text):
        raise PrismError("this model has no chat template; give prompts as plain strings, without tools")
    if isinstance(prompt, str) and (raw or not tokenizer.chat_template):
        if listed or arguments:
            raise PrismError("a raw prompt meets no template, so it takes no tools or arguments; give it as messages")
        return encode_text(tokenizer, prompt)
    control = control_of(tokenizer)
    with blame("the chat template cannot render the prompt"):
        if raw is None and isinstance(prompt, str) and is_rendered(tokenizer, prompt):
            raise PrismError(
                "the prompt is already rendered by the chat template. Set raw_prompts to true to use such text as it "
                "stands, or to false to wrap it again; or give it as messages"
            )
        messages, arguments = control.shield(messages), control.shield(arguments)
        text = render(tokenizer, messages, control.shield(listed), today, arguments)
        if listed and text == render(tokenizer, messages, None, today, arguments):
            raise PrismError("this model's chat template ignores tools; describe them in a system message instead")
    for message in messages:
        if message["role"] not in _ROLES and message["content"].strip() not in text:
            raise PrismError(f"this model's chat template drops messages of the role {message['role']!r:.40}")
    with blame("cannot tokenize the prompt"):
        return control.encode(text)


def encode_reply(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """A reply as the model would write it, without the token that ends it."""
    control = control_of(tokenizer)
    with blame("cannot tokenize the reply"):
        return control.encode(control.shield(text))


def starts_turn(tokenizer: PreTrainedTokenizerBase, prompt: Prompt, raw: bool | None = None) -> bool:
    """Whether the reply is a message of its own, and does not continue the prompt's text."""
    return bool(tokenizer.chat_template) and (not raw if isinstance(prompt, str) else prompt[-1]["role"] != "assistant")


def closing_length(tokenizer: PreTrainedTokenizerBase) -> int:
    """How many tokens the chat template puts after the user's text: the default prefix length."""
    if not tokenizer.chat_template:
        return RAW_PREFIX_LENGTH
    first, second = (encode_prompt(tokenizer, text)[::-1] for text in ("a", "1"))
    return max(1, next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), 1))


def newline_id(tokenizer: PreTrainedTokenizerBase) -> int:
    """The token that an inserted prefix starts as. SentencePiece puts a space's token before it."""
    ids = tokenizer("\n", add_special_tokens=False)["input_ids"][-1:]
    if tokenizer.decode(ids) != "\n":
        raise PrismError("this model's tokenizer has no token for a newline; leave insert_prefix off")
    return int(ids[0])


def stop_token_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    """Every end-of-sequence id that the tokenizer or the model declares."""
    found: set[int] = set()
    for source in (tokenizer, model.config, model.generation_config):
        ids = getattr(source, "eos_token_id", None)
        found.update([ids] if isinstance(ids, int) else ids or [])
    return tuple(sorted(found))


def turn_end_id(tokenizer: PreTrainedTokenizerBase, stop_ids: Collection[int]) -> int:
    """Of `stop_ids`, the one with which the chat template ends the assistant's turn; or else the tokenizer's."""
    if tokenizer.chat_template:
        turns = [
            {"role": role, "content": text} for role, text in (("user", "a"), ("assistant", SAMPLE), ("user", "a"))
        ]
        after = render(tokenizer, turns).rpartition(SAMPLE)[2]
        for token in tokenizer(after, add_special_tokens=False)["input_ids"]:
            if token in stop_ids:
                return int(token)
    if not stop_ids:
        raise PrismError("this model has no end-of-sequence token; set eos_token in its tokenizer")
    return int(tokenizer.eos_token_id if tokenizer.eos_token_id in stop_ids else min(stop_ids))
