"""Multiple-choice science questions.

Rows have `prompt`, `choices`, `ground_truth` (a letter) and `completion` (a reply for the warm start).
With `answer_text`, options are listed without letters and the reply names one by its text.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from datasets import Dataset

from prism_bench.tasks.sources import Row, build, check_split, upstream_rows
from prism_infer.internal import Location

# As in the paper (Appendix A.1), a system message states the format. The wording is ours.
_SYSTEM = (
    "You answer multiple-choice science questions. Work step by step, and reply in exactly this form:\n"
    "<{tag}> all of your reasoning </{tag}> <answer> {wanted}, and nothing else </answer>"
)


@dataclass(frozen=True)
class _Style:
    reasoning_tag: str = "think"
    answer_text: bool = False

    def row(self, question: str, options: Sequence[str], gold: int) -> Row:
        options, tag = [str(option).strip() for option in options], self.reasoning_tag
        marks = ["-"] * len(options) if self.answer_text else [f"{letter}." for letter in ascii_uppercase]
        listed = "\n".join(f"{mark} {option}" for mark, option in zip(marks, options, strict=False))
        wanted = "the text of the right option" if self.answer_text else "the letter of the right option"
        answer = options[gold] if self.answer_text else ascii_uppercase[gold]
        return {
            "prompt": [
                {"role": "system", "content": _SYSTEM.format(tag=tag, wanted=wanted)},
                {"role": "user", "content": f"{question.strip()}\nChoices:\n{listed}"},
            ],
            "choices": options,
            "ground_truth": ascii_uppercase[gold],
            "completion": f"<{tag}>One option fits.</{tag}>\n<answer>{answer}</answer>",
        }

    def labelled(self, row: Row) -> Row | None:
        texts, labels = row["choices"]["text"], [str(label) for label in row["choices"]["label"]]
        usable = len(texts) == len(labels) and str(row["answerKey"]) in labels
        return self.row(row["question"], texts, labels.index(str(row["answerKey"]))) if usable else None


def sciknoweval(
    source: Location | None = None, *, split: str = "train", limit: int | None = None, **style: Any
) -> Dataset:
    """The well-formed four-option rows of V2. Upstream has one split, named `test`, which the paper trains on."""
    check_split("SciKnowEval", split, "train")
    form, rows = _Style(**style), upstream_rows(source, "test", "hicai-zju/SciKnowEval", unnamed=True, name="v2")
    return build("SciKnowEval", rows, lambda row: form.labelled(row) if row["type"] == "mcq-4-choices" else None, limit)


def arc_easy(
    source: Location | None = None, *, split: str = "train", limit: int | None = None, **style: Any
) -> Dataset:
    rows = upstream_rows(source, split, "allenai/ai2_arc", unnamed=split == "train", name="ARC-Easy")
    return build("ARC-Easy", rows, _Style(**style).labelled, limit)


def scienceqa(
    source: Location | None = None,
    *,
    split: str = "test",
    subject: str | None = None,
    task: str | None = None,
    limit: int | None = None,
    **style: Any,
) -> Dataset:
    """Rows without an image, with their hint. `lecture` and `solution` give the answer away and are left out.

    The paper's rows have the `subject` "natural science" and the `task` "closed choice".
    """
    form = _Style(**style)

    def convert(row: Row) -> Row | None:
        if row.get("image") or (subject and row["subject"] != subject) or (task and row["task"] != task):
            return None
        return form.row(f"{row['hint'] or ''}\n{row['question']}", row["choices"], row["answer"])

    return build(
        "ScienceQA", upstream_rows(source, split, "derek-thomas/ScienceQA", unnamed=split == "test"), convert, limit
    )


def gpqa(
    source: Location | None = None, *, split: str = "test", seed: int = 0, limit: int | None = None, **style: Any
) -> Dataset:
    """`gpqa_main`, with options shuffled by `seed` and the question. Its authors ask that no example be published."""
    check_split("GPQA", split, "test")
    form = _Style(**style)

    def convert(row: Row) -> Row:
        options = [row["Correct Answer"], *(row[f"Incorrect Answer {i}"] for i in (1, 2, 3))]
        order = random.Random(f"{seed}/{row['Question'].split()}").sample(range(4), 4)
        return form.row(row["Question"], [options[i] for i in order], order.index(0))

    return build(
        "GPQA", upstream_rows(source, "train", "Idavidrein/gpqa", unnamed=True, name="gpqa_main"), convert, limit
    )


def measure(row: Mapping[str, Any], text: str, rewards: Mapping[str, float]) -> dict[str, float]:
    """In percent. Avg is the mean of the other three, as the paper's cells are."""
    well_formed, correct = 100 * rewards["format"], 100 * rewards["correctness"]
    joint = min(well_formed, correct)
    return {"Fmt": well_formed, "Acc": correct, "Joint": joint, "Avg": (well_formed + correct + joint) / 3}
