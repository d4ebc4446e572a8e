import pytest

from prism_rewards import RewardError, choice_correctness, choice_format
from prism_rewards.builtin.choice import extract_choice

OPTIONS = ["the sun", "A rock", "water."]
GOOD = "<reasoning>so</reasoning>\n<answer>B</answer>"


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        (GOOD, "B"),
        ("<answer>A</answer> no, <answer> (c) </answer>", "C"),
        ("\\boxed{A} <answer>B</answer>", "B"),
        ("the answer is A, so \\boxed{\\text{C}}", "C"),
        ("Hence the answer is **B**.", "B"),
        ("<answer>The  Sun.</answer>", "A"),
        ("<answer>A rock</answer>", "B"),
        ("<answer>C. water</answer>", "C"),
        ("<answer>A. water</answer>", None),
        ("<answer>A or B</answer>", None),
        ("<answer>A, B</answer>", None),
        ("<answer>D</answer>", None),
        ("<answer></answer>", None),
        ("B", None),
    ],
)
def test_extraction(text, letter):
    assert extract_choice(text, OPTIONS) == letter
    assert choice_correctness([text], ground_truth=["B"], choices=[OPTIONS]) == [letter == "B"]


def test_the_paper_reads_the_answer_block_alone():
    replies = [GOOD, "\\boxed{B}", "The answer is B."]
    assert choice_correctness(replies, ground_truth=["B"] * 3, block_only=True) == [1, 0, 0]
    assert choice_correctness(replies, ground_truth=["B"] * 3) == [1, 1, 1]


def test_options_that_look_alike():
    assert extract_choice("<answer>Aa</answer>", ["AA", "Aa", "aa"]) == "B"
    assert extract_choice("<answer>A</answer>", ["B", "A"]) == "A"


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        (f" {GOOD}\n", {}, 1),
        (GOOD + " done", {}, 0),
        ("Well " + GOOD, {}, 0),
        (GOOD.replace("\n", " so "), {}, 0),
        (GOOD + "<answer>B</answer>", {}, 0),
        ("<answer>B</answer>", {}, 0),
        (GOOD.replace(">B<", ">D<"), {}, 0),
        (GOOD.replace(">B<", ">AB<"), {}, 0),
        (GOOD.replace(">B<", ">water<"), {}, 0),
        (GOOD.replace(">B<", ">water<"), {"accept_text": True}, 1),
        (GOOD.replace("reasoning", "think"), {}, 1),
        (GOOD.replace("reasoning", "think"), {"reasoning_tag": "reasoning"}, 0),
        ("Well <think>so</think> and <answer>it is B</answer>.", {"order_only": True}, 1),
        ("<answer>B</answer><think>so</think>", {"order_only": True}, 0),
        ("<think>so <answer>B</answer></think>", {"order_only": True}, 0),
        ("<think>so</think><answer>B", {"order_only": True}, 0),
        (GOOD.replace("reasoning", "think"), {"reasoning_tag": "think"}, 1),
        ("so</think><answer>A</answer>", {"reasoning_tag": "think", "tag_in_prompt": True}, 1),
    ],
)
def test_format(text, settings, expected):
    assert choice_format([text], choices=[OPTIONS], **settings) == [expected]


def test_choices_from_a_csv_cell_are_json_or_refused():
    replies = ["<answer>B. 2</answer>", "<answer>K</answer>"]
    assert choice_correctness(replies, ground_truth=["B", "K"], choices=["[1, 2]"] * 2) == [1, None]
    with pytest.raises(RewardError, match="`choices` must be a list"):
        choice_correctness(replies, ground_truth=["B"] * 2, choices=["red; blue"] * 2)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<think>The answer is B", 0),
        ("<reasoning><answer>B</answer> or not", 0),
        ("<think>\\boxed{B}</think> I am not", 0),
        ("<think><answer>A</answer>?</think> \\boxed{B}", 1),
    ],
)
def test_only_what_follows_the_thought_is_an_answer(reply, expected):
    assert choice_correctness([reply], ground_truth=["B"]) == [expected]
