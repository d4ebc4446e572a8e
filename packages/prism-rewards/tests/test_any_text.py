import subprocess
import sys

import pytest
from hypothesis import given, strategies as st

from prism_rewards.references import BUILT_IN

GOLD = '<think>a</think>\n<tool_call>\n{"name": "f", "parameters": {"a": [1]}}\n</tool_call>'
FRAGMENTS = [
    *(f"<{end}{tag}>" for tag in ("think", "tool_call", "response", "answer", "reasoning") for end in ("", "/")),
    *(
        "\n",
        " ",
        "\\boxed{",
        "answer is",
        "A.",
        "[",
        "9",
        '{"name": "f", "parameters": {}}\n',
        '{"name": [], "parameters": 1}',
    ),
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=5), max_size=12).map("".join)


@pytest.mark.parametrize("reward", BUILT_IN.values(), ids=BUILT_IN)
@given(texts, texts | st.sampled_from([GOLD, "A"]), st.lists(texts, max_size=3))
def test_never_raises_and_keeps_its_bounds(reward, text, gold, options):
    (score,) = reward([text], ground_truth=[gold], choices=[options])
    assert score is None or reward.bounds[0] <= score <= reward.bounds[1]


@pytest.mark.parametrize("fragment", FRAGMENTS)
def test_a_degenerate_megabyte_is_scored(fragment):
    body = fragment * (1_000_000 // len(fragment))
    for text in (body, f"<think></think>\n<tool_call>\n{body}\n</tool_call>", f"<answer>{body}x</answer>"):
        assert BUILT_IN["tool_correctness"]([text], ground_truth=[GOLD])[0] < -2.9
        assert BUILT_IN["choice_correctness"]([text], ground_truth=["B"], choices=[["x y", "z"]]) == [0]
        assert BUILT_IN["choice_format"]([text]) == BUILT_IN["tool_length"]([text]) == [0]


def test_imports_only_the_standard_library():
    code = "import sys, prism_rewards; sys.exit(bool({'torch', 'transformers', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
