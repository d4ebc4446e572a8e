"""The demo's prompts and its two opposed rewards."""

import random
import re
from collections.abc import Sequence
from typing import Any

from datasets import Dataset

from prism_rewards import bounded, completion_text
from prism_rewards.internal import Completion

MAX_TOKENS = 60
MIN_WORDS = 5
FULL_WORDS = 32

TOPICS = """
    violin river tiger bridge castle desert forest glacier harbor library lighthouse market museum piano rainbow
    telescope volcano whale bicycle camera candle compass dolphin farm garden guitar hammer hospital kite lake lemon
    magnet mirror mountain parrot penguin planet pyramid rabbit robot rocket school spider submarine sunflower
    thermometer tornado train turtle village waterfall windmill zebra bakery balloon beach camel canyon cave clock
    cloud comet drum flute fountain frog giraffe helicopter horse jungle ladder map microscope newspaper pencil
    pumpkin sailboat satellite shark stadium swamp tent tractor trumpet tunnel wolf banana bee carrot diamond
""".split()  # noqa: SIM905
TEMPLATES = (
    "In one simple sentence, what is a {}?",
    "Describe a {} in a few words.",
    "Define a {} in one short sentence.",
    "In a few words, what is a {}?",
    "What is a {}? Answer in one short sentence.",
    "In just one line, what is a {}?",
)
HELD_OUT_TOPICS = 16

# A last word that shows the sentence to be cut short, whatever punctuation follows it.
_DANGLING = frozenset("a an the and or but of to with for that which is are its their by as in from".split())  # noqa: SIM905
_FILLER = _DANGLING | {"it", "on", "at", "has", "can", "be"}


def demo_prompts(split: str = "train") -> Dataset:
    """Every template for every topic. The test split's topics never occur in training."""
    topics = TOPICS[:HELD_OUT_TOPICS] if split == "test" else TOPICS[HELD_OUT_TOPICS:]
    rows = [{"prompt": template.format(topic), "topic": topic} for topic in topics for template in TEMPLATES]
    return Dataset.from_list(random.Random(0).sample(rows, len(rows)))


def _content(completion: Completion, ids: Sequence[int], topic: str) -> list[str]:
    """The words of a finished sentence that says what the topic is; none for any other reply."""
    text = completion_text(completion).strip().strip('"')
    words = re.findall(r"[a-z]+(?:['-][a-z]+)*", text.lower())
    finished = len(ids) < MAX_TOKENS and text.endswith((".", "!")) and text[:1].isupper()
    if not finished or len(words) < MIN_WORDS or words[-1] in _DANGLING:
        return []
    on_topic = any(word.startswith(topic) for word in words[:4])
    informative = {word for word in words if word not in _FILLER and not word.startswith(topic)}
    return words if on_topic and len(informative) >= 2 and "sentence" not in words else []


@bounded((0, 1))
def brief(
    completions: Sequence[Completion], completion_ids: Sequence[Sequence[int]], topic: Sequence[str], **columns: Any
) -> list[float]:
    """1 for a sound sentence of five words, falling to 0.05 at thirty. A gentler slope would drown in the zeros."""
    counts = map(len, map(_content, completions, completion_ids, topic))
    return [max(0.05, 1 - (count - MIN_WORDS) / 26) if count else 0.0 for count in counts]


@bounded((0, 1))
def thorough(
    completions: Sequence[Completion], completion_ids: Sequence[Sequence[int]], topic: Sequence[str], **columns: Any
) -> list[float]:
    """Distinct words in a sound sentence, as a share of thirty-two. Repeating earns nothing."""
    return [min(1.0, len(set(words)) / FULL_WORDS) for words in map(_content, completions, completion_ids, topic)]
