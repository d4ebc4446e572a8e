"""The demo's prompts and its two opposed rewards."""

import random
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from datasets import Dataset

from prism_rewards import bounded, completion_text
from prism_rewards.internal import Completion

MAX_TOKENS = 56
MIN_WORDS = 5
# Each reward is level past its best length. So neither pays for fragments, and whichever is losing pulls the harder.
BRIEF_WORDS, WORDY = 14, 30
FULL_WORDS, FEW_WORDS = 34, 6
CUT_OFF_SHARE = 0.87  # much less, and both rewards pull to short replies; at 1, plain questions never learn to finish

TOPICS = """
    violin river tiger bridge castle desert forest glacier harbor library lighthouse market museum piano rainbow
    telescope volcano whale bicycle camera candle compass dolphin farm garden guitar hammer hospital kite lake lemon
    magnet mirror mountain parrot penguin planet pyramid rabbit robot rocket school spider submarine sunflower
    thermometer tornado train turtle village waterfall windmill zebra bakery balloon beach camel canyon cave clock
    cloud comet drum flute fountain frog giraffe helicopter horse jungle ladder map microscope newspaper pencil
    pumpkin sailboat satellite shark stadium swamp tent tractor trumpet tunnel wolf banana bee carrot diamond
""".split()  # noqa: SIM905
# The base model answers the first forms in a sentence, and runs past the limit on the last.
TRAINED_FORMS = (
    "In one simple sentence, what is a {}?",
    "Describe a {} in a few words.",
    "In a sentence or two, what is a {}?",
    "Say what a {} is in a line or two.",
    "What is a {}? Keep it short.",
    "Name one thing about a {}.",
    "What is a {}?",
    "Define a {}.",
)
HELD_OUT_FORMS = ("What's a {}?", "Tell me what a {} is.", "What is meant by a {}?", "Explain what a {} is.")

# Topics, forms, and how many of their combinations. Only the two test splits share topics.
_SPLITS = {
    "train": (TOPICS[24:], TRAINED_FORMS, None),
    "validation": (TOPICS[16:24], TRAINED_FORMS, 32),
    "test": (TOPICS[:16], TRAINED_FORMS, 32),
    "new forms": (TOPICS[:16], HELD_OUT_FORMS, 32),
}

# A last word that shows the sentence to be cut short, whatever punctuation follows it.
_DANGLING = frozenset("a an the and or but of to with for that which is are its their by as in from".split())  # noqa: SIM905
_FILLER = _DANGLING | {"it", "on", "at", "has", "can", "be"}


def demo_prompts(split: str = "train", limit: int | None = None) -> Dataset:
    """`limit` takes another number of the split's combinations."""
    topics, forms, count = _SPLITS[split]
    rows = [{"prompt": form.format(topic), "topic": topic} for topic in topics for form in forms]
    return Dataset.from_list(random.Random(0).sample(rows, min(limit or count or len(rows), len(rows))))


class _Reply(NamedTuple):
    sentences: list[list[str]]  # the words of each whole one; there are none unless they say what the topic is
    rest: list[str]  # the words after them, where it is cut off
    finished: bool


def _read(completion: Completion, ids: Sequence[int], topic: str) -> _Reply:
    text = completion_text(completion).strip().strip('"')
    parts = re.split(r"[.!]+", text.lower())
    *sentences, rest = (re.findall(r"[a-z]+(?:['-][a-z]+)*", part) for part in parts)
    finished = len(ids) < MAX_TOKENS and text.endswith((".", "!"))
    if not sentences or not text[:1].isupper():
        return _Reply([], rest, finished)
    first = sentences[0]
    on_topic = any(word.startswith(topic) for word in first[:4])
    informative = {word for word in first if word not in _FILLER and not word.startswith(topic)}
    sound = all(words and words[-1] not in _DANGLING and "sentence" not in words for words in sentences)
    answers = on_topic and len(first) >= MIN_WORDS and len(informative) >= 2
    return _Reply(sentences if answers and sound else [], rest, finished)


def _ramp(words: int, worst: int, best: int) -> float:
    """From 0.15 at `worst` to 1 at `best`, and level beyond them."""
    return 0.15 + 0.85 * min(1.0, max(0.0, (words - worst) / (best - worst)))


@bounded((0, 1))
def brief(
    completions: Sequence[Completion], completion_ids: Sequence[Sequence[int]], topic: Sequence[str], **columns: Any
) -> list[float]:
    """1 for a sound reply of up to 14 words, falling to 0.15 at 30.

    One that is cut off gets under 0.1, and more the shorter its first sentence, so that a group of them still teaches.
    """

    def score(reply: _Reply) -> float:
        if not reply.sentences:
            return 0.0
        if not reply.finished:
            return 0.1 * max(0.1, 1 - len(reply.sentences[0]) / 40)
        return _ramp(sum(map(len, reply.sentences)), WORDY, BRIEF_WORDS)

    return [score(reply) for reply in map(_read, completions, completion_ids, topic)]


@bounded((0, 1))
def thorough(
    completions: Sequence[Completion], completion_ids: Sequence[Sequence[int]], topic: Sequence[str], **columns: Any
) -> list[float]:
    """From 0.15 for a sound reply of 6 distinct words to 1 for one of 34, and less if it is cut off.

    The words of an unfinished sentence count. Otherwise going on would seldom pay, and every reply would shrink.
    """

    def score(reply: _Reply) -> float:
        distinct = len({word for words in (*reply.sentences, reply.rest) for word in words})
        return _ramp(distinct, FEW_WORDS, FULL_WORDS) * (1 if reply.finished else CUT_OFF_SHARE)

    return [score(reply) if reply.sentences else 0.0 for reply in map(_read, completions, completion_ids, topic)]
