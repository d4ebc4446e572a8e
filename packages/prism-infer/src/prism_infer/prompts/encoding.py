"""The one path from a prompt to token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from prism_infer.errors import PrismError, blame

Prompt = str | Sequence[Mapping[str, Any]]

RAW_PREFIX_LENGTH = 4


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Text as it stands, with the tokenizer's opening token added unless the text has it already."""
    opened = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    with blame("cannot tokenize the prompt"):
        return list(tokenizer(text, add_special_tokens=not opened, verbose=False)["input_ids"])


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase, prompt: Prompt, *, tools: Sequence[Mapping[str, Any]] | None = None
) -> list[int]:
    """A string is one user message, or raw text if the model has no chat template.

    A last message from the assistant is continued, as in TRL.
    """
    if isinstance(prompt, str):
        if not tokenizer.chat_template:
            return encode_text(tokenizer, prompt)
        prompt = [{"role": "user", "content": prompt}]
    if not (isinstance(prompt, Sequence) and prompt and all(map(_is_message, prompt))):
        raise PrismError(f"a prompt is a string or a list of messages with role and content, got {prompt!r:.80}")
    if not tokenizer.chat_template:
        raise PrismError("this model has no chat template; give prompts as plain strings")
    messages: list[Any] = list(prompt)
    continued = messages[-1]["role"] == "assistant"
    with blame("the chat template cannot render the prompt"):
        text = tokenizer.apply_chat_template(
            [dict(message) for message in messages],
            tools=tools,
            tokenize=False,
            add_generation_prompt=not continued,
            continue_final_message=continued,
        )
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, Mapping)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str) or bool(message.get("tool_calls")))
    )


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
