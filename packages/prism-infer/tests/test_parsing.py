"""Thoughts and tool calls, whole and as the text grows."""

import json

import pytest

from prism_infer.serving.thoughts import split_thought
from prism_infer.serving.tool_calls import CallReader

TYPES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "plan", "parameters": {"type": "object", "properties": TYPES}}}]
PLAN = ("plan", {"city": "7", "days": 7})
BARE = '{"name": "plan", "parameters": {"city": "7", "days": 7}}'
TAGGED = "<function=plan>\n<parameter=city>\n7\n</parameter>\n<parameter=days>\n7\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("text", "bare", "content", "calls"),
    [
        (f"Yes.<tool_call>\n{BARE.replace('parameters', 'arguments')}\n</tool_call>", False, "Yes.", [PLAN]),  # Qwen
        (f"<tool_call>\n{BARE}\n{BARE}\n</tool_call>", False, "", [PLAN, PLAN]),  # ToolRL
        (
            f"<tool_call>\n{TAGGED}\n</tool_call>\n<tool_call>\n{TAGGED}\n</tool_call>",
            False,
            "",
            [PLAN, PLAN],
        ),  # Qwen3.5
        (BARE, True, "", [PLAN]),  # Llama 3
        (f"<|python_tag|>{BARE}; {BARE}", True, "", [PLAN, PLAN]),
        (BARE, False, BARE, []),
        (BARE.replace("plan", "other"), True, BARE.replace("plan", "other"), []),
        (f"{BARE} is a call", True, f"{BARE} is a call", []),
        ("<tool_call>\n<function=plan>", False, "<tool_call>\n<function=plan>", []),
    ],
)
def test_calls(text, bare, content, calls):
    reader = CallReader(TOOLS, bare)
    found_content, found = reader.split(text)
    assert found_content == content
    assert [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in found] == calls
    assert all(content.startswith(reader.before_calls(text[:end])) for end in range(len(text) + 1))


@pytest.mark.parametrize(
    ("opening", "text", "thought", "rest"),
    [
        ("", " <think>\nHm </b>.\n</think>\nFour.", "Hm </b>.", "\nFour."),
        ("<think>\n", "Hm.</think>Four.", "Hm.", "Four."),
        ("", "<reasoning>Hm </reas", "Hm </reas", ""),
        ("", "<thin air", "", "<thin air"),
        ("", "No <think>thought</think>", "", "No <think>thought</think>"),
    ],
)
def test_thoughts(opening, text, thought, rest):
    assert split_thought(text, opening, final=True)[1:] == (thought, rest)
    for end in range(len(text) + 1):
        early = split_thought(text[:end], opening, final=False)
        assert thought.startswith(early.thought) and rest.startswith(early.rest)
