"""Rewards for multiple-choice questions. `ground_truth` is a letter; `choices`, if present, lists the options."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from prism_rewards.convention import Completion, between, bounded, completion_text, ground_truths

_LABELLED = re.compile(r"\(?([A-Za-z])(?:[).:]+\s*+(.*))?", re.DOTALL)
_ANSWER_IS = re.compile(r"answer is:?", re.IGNORECASE)


def _options(columns: Mapping[str, Any], count: int) -> list[Sequence[str]]:
    rows = columns.get("choices") or [None] * count
    return [(row["text"] if isinstance(row, Mapping) else row) or [] for row in rows]


def _letters(options: Sequence[str]) -> list[str]:
    return list(ascii_uppercase[: len(options) or None])


def _by_text(answer: str, options: Sequence[str]) -> str | None:
    """Exact matches come first, since options such as genotypes differ only in case."""
    for plain in (str.strip, lambda text: " ".join(text.casefold().split()).rstrip(".")):
        wanted = plain(answer)
        if found := [letter for letter, text in zip(ascii_uppercase, options, strict=False) if plain(text) == wanted]:
            return found[0] if len(found) == 1 and wanted else None
    return None


def _stated_answer(reply: str) -> str:
    closed, found, _ = reply.rpartition("</answer>")
    if found and (block := between(closed + found, "answer", last=True)) is not None:
        return block
    if "\\boxed{" in reply:
        return reply.rpartition("\\boxed{")[2].partition("}")[0].removeprefix("\\text{")
    parts = _ANSWER_IS.split(reply)
    return parts[-1] if len(parts) > 1 else ""


def extract_choice(reply: str, options: Sequence[str] = ()) -> str | None:
    """The letter given in the last answer block, else in `\\boxed{}`, else after a closing "answer is".

    It may be written as `B`, `(B)`, `B. option text` or the option's text. Naming several gives None.
    """
    answer = _stated_answer(reply).strip().removesuffix(".").strip("* ")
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


@bounded((0, 1))
def choice_format(
    completions: Sequence[Completion],
    *,
    reasoning_tag: str = "reasoning",
    tag_in_prompt: bool = False,
    accept_text: bool = False,
    **columns: Any,
) -> list[float | None]:
    """1 if the whole reply is one reasoning block and then one `<answer>` block that holds a valid letter.

    Args:
        tag_in_prompt: the chat template opens the reasoning block itself, as R1's does.
        accept_text: an option's text may stand for its letter. Very small models cannot pick letters.
    """
    opening = f"<{reasoning_tag}>" if tag_in_prompt else ""
    pairs = zip(map(completion_text, completions), _options(columns, len(completions)), strict=True)
    return [
        float(_well_formed(opening + reply.strip(), options, reasoning_tag, accept_text)) for reply, options in pairs
    ]


@bounded((0, 1))
def choice_correctness(completions: Sequence[Completion], **columns: Any) -> list[float | None]:
    """1 if `extract_choice` finds the gold letter, whatever the format. None where the gold is no valid letter."""
    scores: list[float | None] = []
    rows = zip(completions, ground_truths(columns), _options(columns, len(completions)), strict=True)
    for completion, gold, options in rows:
        letter = str(gold).strip().upper()
        chosen = extract_choice(completion_text(completion), options)
        scores.append(float(chosen == letter) if letter in _letters(options) else None)
    return scores
