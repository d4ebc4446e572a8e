import json

import pytest

from prism_rewards import tool_correctness, tool_format, tool_length


def reply(*calls, thought="hm"):
    lines = "\n".join(json.dumps({"name": name, "parameters": parameters}) for name, parameters in calls)
    return f"<think>{thought}</think>\n<tool_call>\n{lines}\n</tool_call>"


RIGHT = ("f", {"a": 1, "b": "x"})
CALL = reply(RIGHT)
RESPONSE = "<think>hm</think>\n<response>ok</response>"
BOTH = CALL + "\n<response>ok</response>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CALL, 3),
        (reply(("f", {"a": True, "b": "x"})), 3),
        (reply(("f", {"a": 1, "b": "x", "c": 0})), 2.5),
        (reply(RIGHT, RIGHT), 2.25),
        (reply(("f", {"a": 2, "b": "x"})), 1.5),
        (reply(("f", {"a": "1", "b": "x"})), 1.5),
        (reply(("f", {"a": 1})), 0.75),
        (reply(("f", {})), -1.5),
        (reply(*[("f", {"a": a, "b": "x"}) for a in range(10)]), 1.65),
        (reply(("g", RIGHT[1])), -3),
        (RESPONSE, -3),
        (CALL.replace("}}", "}}\nnot json"), -3),
        (CALL.replace("parameters", "arguments"), -3),
        (reply(RIGHT, thought="I will use <tool_call>"), -3),
        (CALL + reply(("g", {})), 3),
    ],
)
def test_correctness(text, expected):
    assert tool_correctness([text], ground_truth=[CALL]) == [pytest.approx(expected)]


def test_correctness_by_kind_of_gold():
    golds = [RESPONSE, reply(RIGHT, thought="a <tool_call> it is"), CALL.replace("{", "("), None]
    assert tool_correctness([CALL] * 4, ground_truth=golds) == [0, 3, None, None]
    assert tool_correctness([CALL], reward_model=[{"ground_truth": CALL}]) == [3]


def test_matching_is_greedy_and_a_zero_pair_uses_no_call():
    gold = reply(("f", {"a": 1}), ("f", {"a": 2}))
    assert tool_correctness([reply(("f", {"a": 2}))], ground_truth=[gold]) == [pytest.approx(6 * 1.5 / 5 - 3)]
    gold = reply(("f", {"z": 1}), ("f", {"a": 2}))
    assert tool_correctness([reply(("f", {"a": 2}))], ground_truth=[gold]) == [pytest.approx(6 * 2.5 / 5 - 3)]


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        (f"\n {CALL} \n", CALL, 1),
        (BOTH, BOTH, 1),
        (RESPONSE, RESPONSE, 1),
        (RESPONSE.replace("ok", ""), RESPONSE, 1),
        (CALL.replace("{", "("), CALL, 1),
        ("<think>a</think> between " + CALL, CALL, 1),
        (CALL.replace("</think>\n", "</think>\n\n"), CALL, 0),
        (CALL.replace("<tool_call>\n", "<tool_call>"), CALL, 0),
        (CALL.replace("\n</tool_call>", "</tool_call>"), CALL, 0),
        (reply(RIGHT, thought="<tool_call>"), CALL, 0),
        (BOTH, CALL, 0),
        (BOTH, RESPONSE, 0),
        (CALL, BOTH, 0),
        ("Sure. " + CALL, CALL, 0),
    ],
)
def test_format(text, gold, expected):
    assert tool_format([text], ground_truth=[gold]) == [expected]


def test_length():
    texts = [f"<think>{'w ' * n}</think>" for n in (0, 100, 256, 900)] + ["<think>a b", "a b</think>"]
    assert tool_length(texts) == [0, 100 / 512, 0.5, 1, 0, 0]
    assert tool_length(["<think>a b c</think><think>a</think>"], max_words=4) == [0.25]


def test_a_message_that_trl_parsed_scores_as_its_text():
    call = {"type": "function", "function": {"name": "f", "arguments": RIGHT[1]}}
    message = [{"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call]}]
    assert tool_format([message], ground_truth=[CALL]) + tool_correctness([message], ground_truth=[CALL]) == [1, 3]


def test_a_call_inside_an_unfinished_thought_earns_nothing():
    call = '<tool_call>\n{"name": "f", "parameters": {}}\n</tool_call>'
    replies, golds = [f"Maybe {call}", f"So.</think>\n{call}"], [f"<think></think>\n{call}"] * 2
    assert tool_correctness(replies, ground_truth=golds, reply_openings=["<think>"] * 2) == [-3, 3]
