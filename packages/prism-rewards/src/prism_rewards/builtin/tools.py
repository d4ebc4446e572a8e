"""ToolRL's three rewards (Qian et al., 2025), for replies of a thought, then tool calls, a response or both."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from prism_rewards.convention import (
    Completion,
    after_thought,
    between,
    bounded,
    ground_truths,
    is_still_thinking,
    whole_replies,
)


class Call(NamedTuple):
    name: str
    parameters: dict[str, Any]


def parse_call(line: str) -> Call | None:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return None
    match value:
        case {"name": str(name), "parameters": dict(parameters)}:
            return Call(name, parameters)
    return None


def _strict_calls(text: str) -> list[Call] | None:
    """The first block's calls, or None unless every line is one."""
    block = between(text, "tool_call")
    if block is None:
        return None
    calls = []
    for line in block.partition("<tool_call>")[0].strip().split("\n"):
        if (call := parse_call(line)) is None:
            return None
        calls.append(call)
    return calls


def _well_formed(reply: str, gold: str) -> bool:
    rest = reply.strip()
    for tag, padding in (("response", ""), ("tool_call", "\n")):
        if f"<{tag}>" in after_thought(gold):
            opening, closing = f"\n<{tag}>{padding}", f"{padding}</{tag}>"
            if reply.count(f"<{tag}>") != 1 or reply.count(f"</{tag}>") != 1 or not rest.endswith(closing):
                return False
            rest, found, _ = rest.removesuffix(closing).partition(opening)
            if not found:
                return False
    return rest.startswith("<think>") and rest.endswith("</think>")


def _jaccard(first: Iterable[str], second: Iterable[str]) -> float:
    a, b = Counter(first), Counter(second)
    return (a & b).total() / (a | b).total() if a or b else 1.0


def _pair_score(gold: Call, call: Call) -> float:
    given = call.parameters
    return _jaccard(list(gold.parameters), list(given)) + sum(
        name in given and given[name] == value for name, value in gold.parameters.items()
    )


def _correctness(reply: str, gold: str) -> float | None:
    if "<tool_call>" not in after_thought(gold):
        return 0.0
    wanted, unused = _strict_calls(after_thought(gold)), _strict_calls(reply)
    if wanted is None:
        return None
    if unused is None or is_still_thinking(reply):
        return -3.0
    total = _jaccard((call.name for call in wanted), (call.name for call in unused))
    for target in wanted:
        scores = [_pair_score(target, call) if call.name == target.name else 0 for call in unused]
        if best := max(scores, default=0):
            total += best
            del unused[scores.index(best)]
    return 6 * total / (1 + sum(1 + len(call.parameters) for call in wanted)) - 3


@bounded((0, 1))
def tool_format(completions: Sequence[Completion], **columns: Any) -> list[float | None]:
    """1 if the thought is followed by exactly the blocks that the gold answer has, one newline apart."""
    pairs = zip(whole_replies(completions, columns), ground_truths(columns), strict=True)
    return [None if gold is None else float(_well_formed(reply, gold)) for reply, gold in pairs]


@bounded((-3, 3))
def tool_correctness(completions: Sequence[Completion], **columns: Any) -> list[float | None]:
    """Agreement with the gold calls in names, parameters and values: 0 if there are none, None if they are not JSON."""
    pairs = zip(whole_replies(completions, columns), ground_truths(columns), strict=True)
    return [None if gold is None else _correctness(reply, gold) for reply, gold in pairs]


@bounded((0, 1))
def tool_length(completions: Sequence[Completion], *, max_words: int = 512, **columns: Any) -> list[float | None]:
    """Words in the last thought, as a share of `max_words`. Longer is better."""
    thoughts = (between(reply, "think", last=True) or "" for reply in whole_replies(completions, columns))
    return [min(1.0, len(thought.split()) / max_words) for thought in thoughts]
