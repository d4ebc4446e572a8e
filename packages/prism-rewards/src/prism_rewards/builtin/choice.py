"""Rewards for multiple-choice questions. `ground_truth` is a letter; `choices`, if present, lists the options."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from prism_rewards.convention import (
    Completion,
    RewardError,
    after_thought,
    between,
    bounded,
    ground_truths,
    whole_replies,
)

_LABELLED = re.compile(r"\(?([A-Za-z])(?:[).:]+\s*+(.*))?", re.DOTALL)
_ANSWER_IS = re.compile(r"answer is:?", re.IGNORECASE)


def _options(columns: Mapping[str, Any], count: int) -> list[Sequence[str]]:
    rows = columns.get("choices") or [None] * count
    return [list(map(str, _listed(row))) for row in rows]


def _listed(choices: Any) -> Sequence[Any]:
    """A list, ARC's mapping with `text`, or either as JSON, which is how a CSV cell holds them."""
    if isinstance(choices, str):
        with suppress(ValueError):
            choices = json.loads(choices)
    listed = choices["text"] if isinstance(choices, Mapping) else choices or []
    if not isinstance(listed, list | tuple):
        raise RewardError(f'`choices` must be a list, which in a CSV file is written ["a", "b"]; got {choices!r:.60}')
    return listed


def _letters(options: Sequence[str]) -> list[str]:
    return list(ascii_uppercase[: len(options) or None])


def _by_text(answer: str, options: Sequence[str]) -> str | None:
    """Exact matches come first, since options such as genotypes differ only in case."""
    for plain in (str.strip, lambda text: " ".join(text.casefold().split()).rstrip(".")):
        wanted = plain(answer)
        if found := [letter for letter, text in zip(ascii_uppercase, options, strict=False) if plain(text) == wanted]:
            return found[0] if len(found) == 1 and wanted else None
    return None


def _stated_answer(reply: str, block_only: bool) -> str:
    closed, found, _ = reply.rpartition("</answer>")
    block = between(closed + found, "answer", last=True)
    if block is not None or block_only:
        return block or ""
    if "\\boxed{" in reply:
        return reply.rpartition("\\boxed{")[2].partition("}")[0].removeprefix("\\text{")
    parts = _ANSWER_IS.split(reply)
    return parts[-1] if len(parts) > 1 else ""


def extract_choice(reply: str, options: Sequence[str] = (), *, block_only: bool = False) -> str | None:
    """The letter given in the last answer block, else in `\\boxed{}`, else after a closing "answer is".

    Only what follows the thought counts. It may be written as `B`, `(B)`, `B. option text` or the option's text.
    Naming several gives None.
    """
    answer = _stated_answer(after_thought(reply), block_only).strip().removesuffix(".").strip("* ")
    if answer not in _letters(options) and (letter := _by_text(answer, options)):
        return letter
    match = _LABELLED.fullmatch(answer)
    if match and (letter := match[1].upper()) in _letters(options):
        return letter if not match[2] or _by_text(match[2], options) == letter else None
    return None


def _well_formed(reply: str, options: Sequence[str], tag: str, accept_text: bool) -> bool:
    if any(reply.count(mark) != 1 for mark in (f"<{tag}>", f"</{tag}>", "<answer>", "</answer>")):
        return False
    rest = reply.partition(f"</{tag}>")[2].lstrip()
    if not (reply.startswith(f"<{tag}>") and rest.startswith("<answer>") and rest.endswith("</answer>")):
        return False
    answer = (between(rest, "answer") or "").strip()
    return answer in _letters(options) or (accept_text and _by_text(answer, options) is not None)


def _in_order(reply: str, tag: str) -> bool:
    for mark in (f"<{tag}>", f"</{tag}>", "<answer>", "</answer>"):
        _, found, reply = reply.partition(mark)
        if not found:
            return False
    return True


@bounded((0, 1))
def choice_format(
    completions: Sequence[Completion],
    *,
    reasoning_tag: str | None = None,
    tag_in_prompt: bool = False,
    accept_text: bool = False,
    order_only: bool = False,
    **columns: Any,
) -> list[float | None]:
    """1 if the whole reply is one reasoning block and then one `<answer>` block that holds a valid letter.

    Args:
        reasoning_tag: by default either `think` or `reasoning`.
        order_only: the paper's rule: both pairs of tags are there and in order, whatever is in and around them.
        tag_in_prompt: the chat template opens the reasoning block itself, as R1's does. This is for other trainers;
            ours says what the template wrote.
        accept_text: an option's text may stand for its letter. Very small models cannot pick letters.
    """
    tags = [reasoning_tag] if reasoning_tag else ["think", "reasoning"]

    def passes(reply: str, options: Sequence[str], tag: str) -> bool:
        whole = (f"<{tag}>" if tag_in_prompt and "reply_openings" not in columns else "") + reply.strip()
        return _in_order(whole, tag) if order_only else _well_formed(whole, options, tag, accept_text)

    pairs = zip(whole_replies(completions, columns), _options(columns, len(completions)), strict=True)
    return [float(any(passes(reply, options, tag) for tag in tags)) for reply, options in pairs]


@bounded((0, 1))
def choice_correctness(
    completions: Sequence[Completion], *, block_only: bool = False, **columns: Any
) -> list[float | None]:
    """1 if `extract_choice` finds the gold letter, whatever the format. None where the gold is no valid letter.

    Args:
        block_only: the paper's rule: the answer is read from the answer block alone.
    """
    scores: list[float | None] = []
    rows = zip(
        whole_replies(completions, columns), ground_truths(columns), _options(columns, len(completions)), strict=True
    )
    for reply, gold, options in rows:
        letter = str(gold).strip().upper()
        chosen = extract_choice(reply, options, block_only=block_only)
        scores.append(float(chosen == letter) if letter in _letters(options) else None)
    return scores
