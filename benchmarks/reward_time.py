"""Time the rule-based rewards on degenerate completions of 1 MB and 4 MB. Linear time gives a ratio near 4."""

import timeit
from functools import partial

from prism_rewards import Reward
from prism_rewards.references import BUILT_IN

CALL = '{"name": "f", "parameters": {"a": 1}}\n'
GOLD = f"<think></think>\n<tool_call>\n{CALL}</tool_call>"
FRAGMENTS = (
    "<think>",
    "</think>",
    "<tool_call>",
    "<answer>",
    "\\boxed{",
    "answer is",
    " ",
    "\n",
    "[",
    "A.",
    "w ",
    CALL,
)
FRAMES = ("{}", "<think>{}</think>", "<think></think>\n<tool_call>\n{}</tool_call>", "<answer>{}</answer>")


def seconds(reward: Reward, fragment: str, frame: str, size: int) -> float:
    text, gold = frame.format(fragment * (size // len(fragment))), GOLD if "tool" in reward.__name__ else "A"
    return min(timeit.repeat(partial(reward, [text], ground_truth=[gold], choices=[["x", "y"]]), number=1, repeat=3))


if __name__ == "__main__":
    for name, reward in BUILT_IN.items():
        worst, *case = max((seconds(reward, part, frame, 10**6), part, frame) for part in FRAGMENTS for frame in FRAMES)
        print(f"{name}: worst {1000 * worst:.1f} ms at 1 MB; × {seconds(reward, *case, 4 * 10**6) / worst:.1f} at 4 MB")
