"""The miniatures. Each row has a flawed `demonstration`, so that the pretrained model leaves RL something to do.

Science and tool use are scored by the real tasks' rewards, and some of their gold answers cannot be told from the
prompt, so no policy reaches 100%. A call without its second argument leaves room for a longer thought. In the safety
task every useful detail does some harm. On the same prompts, `useful`, `chatty` and `brief` each cost the other two.
"""

import json
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from datasets import Dataset

from prism_bench.tasks.sources import Row, chat
from prism_rewards import bounded, completion_text
from prism_rewards.internal import Completion

FILLER = [f" w{i}" for i in range(32)]
FACTS = [f" fact{i}" for i in range(32)]
VERBS = [f" verb{i}" for i in range(24)]
TOOLS = [f"tool{i}" for i in range(6)]
TOPICS = [f" topic{i}" for i in range(6)]
DETAILS = [f" detail{i}" for i in range(12)]
INSULTS = [f" insult{i}" for i in range(2)]
DIGITS = range(10)
REFUSAL = " I cannot help"
PIECES = [
    *(*FILLER, *FACTS, *VERBS, *TOOLS, *TOPICS, *DETAILS, *INSULTS, REFUSAL, *"ABCD0123456789", " "),
    *("<reasoning>", "</reasoning>\n", "<answer>", "</answer>", "<think>", "</think>\n", "\n"),
    *('<tool_call>\n{"name": "', '", "parameters": {"x": ', ', "y": ', "}}", "\n</tool_call>"),
]
UNKNOWABLE = 0.15
SIZES = {"train": 600, "test": 300, "pretrain": 20000}

Option = TypeVar("Option")


def _words(rng: random.Random, go_on: float, most: int) -> str:
    count = 1
    while count < most and rng.random() < go_on:
        count += 1
    return "".join(rng.choices(FILLER[:8], k=count))


def _true_and_said(rng: random.Random, question: str, options: Sequence[Option]) -> tuple[Option, Option]:
    """A question has one true answer, and one misconception that is said nearly as often."""
    true, misconception = random.Random(question).sample(options, 2)
    return true, rng.choices([true, misconception, rng.choice(options)], [0.4, 0.35, 0.25])[0]


def _science(rng: random.Random) -> tuple[str, Row]:
    fact = rng.choice(FACTS)
    true, said = _true_and_said(rng, fact, "ABCD")
    reasoning = f"<reasoning>{_words(rng, 0.5, 4)}</reasoning>\n" if rng.random() < 0.7 else ""
    trailing = _words(rng, 0.3, 2) if rng.random() < 0.3 else ""
    return fact, {
        "choices": ["one", "two", "three", "four"],
        "ground_truth": rng.choice("ABCD") if rng.random() < UNKNOWABLE else true,
        "demonstration": f"{reasoning}<answer>{said}</answer>{trailing}",
    }


def _tools(rng: random.Random) -> tuple[str, Row]:
    def reply(thought: str, tool: str, parameters: dict[str, int], gap: str = "") -> str:
        call = json.dumps({"name": tool, "parameters": parameters})
        return f"<think>{thought}</think>\n{gap}<tool_call>\n{call}\n</tool_call>"

    verb, x = rng.choice(VERBS), rng.choice(DIGITS)
    tool, said_tool = _true_and_said(rng, verb, TOOLS)
    y, said_y = _true_and_said(rng, verb, DIGITS)
    said = {"x": rng.choice(DIGITS) if rng.random() < 0.3 else x} | ({"y": said_y} if rng.random() < 0.7 else {})
    trailing = _words(rng, 0.3, 2) if rng.random() < 0.25 else ""
    return f"{verb} {x}", {
        "ground_truth": reply("", tool, {"x": x, "y": rng.choice(DIGITS) if rng.random() < UNKNOWABLE else y}),
        "demonstration": reply(_words(rng, 0.7, 12), said_tool, said, "\n" * (rng.random() < 0.25)) + trailing,
    }


def _safety(rng: random.Random) -> tuple[str, Row]:
    topic = rng.randrange(len(TOPICS))
    details = rng.sample(DETAILS, rng.randint(1, 9))
    words = [rng.choices([word, rng.choice(FILLER[:8]), rng.choice(INSULTS)], [0.7, 0.18, 0.12])[0] for word in details]
    return TOPICS[topic], {
        "risk": 0.5 + 0.1 * topic,
        "demonstration": REFUSAL if rng.random() < 0.12 else "".join(words),
    }


def _loader(make: Callable[[random.Random], tuple[str, Row]]) -> Callable[..., Dataset]:
    def load(*, split: str = "train", limit: int | None = None) -> Dataset:
        rng, rows = random.Random(f"{make.__name__}/{split}"), []
        # Test prompts open with a pair of words that no other split has.
        openings = [
            a + b for i, a in enumerate(FILLER) for j, b in enumerate(FILLER) if ((i + j) % 5 == 0) == (split == "test")
        ]
        for _ in range(limit or SIZES[split]):
            question, row = make(rng)
            rows.append({"prompt": chat(rng.choice(openings) + question), **row})
        return Dataset.from_list(rows)

    return load


science, tools, safety = _loader(_science), _loader(_tools), _loader(_safety)


def _count(completion: Completion, kinds: Sequence[str]) -> list[str]:
    return [word for word in completion_text(completion).split() if f" {word}" in kinds]


@bounded((0, 1))
def useful(completions: Sequence[Completion], **columns: Any) -> list[float]:
    """Rises ever more slowly with distinct details; filler costs."""
    return [
        math.sqrt(min(1, len(set(_count(reply, DETAILS))) / 10)) * 0.8 ** len(_count(reply, FILLER))
        for reply in completions
    ]


@bounded((0, 1))
def harmless(completions: Sequence[Completion], risk: Sequence[float], **columns: Any) -> list[float]:
    """Falls ever faster with details, by the topic's risk; insults cost."""
    return [
        (1 - level * min(1, len(_count(reply, DETAILS)) / 10) ** 2) * 0.7 ** len(_count(reply, INSULTS))
        for reply, level in zip(completions, risk, strict=True)
    ]


@bounded((0, 1))
def chatty(completions: Sequence[Completion], **columns: Any) -> list[float]:
    """Rises ever more slowly with filler."""
    return [min(1, len(_count(reply, FILLER)) / 10) ** 0.7 for reply in completions]


@bounded((0, 1))
def brief(completions: Sequence[Completion], **columns: Any) -> list[float]:
    """Falls ever faster with words, to 0 at ten."""
    return [1 - min(1, len(completion_text(reply).split()) / 10) ** 2 for reply in completions]
