"""Train on two rewards of your own, then move the trade-off. Run `python examples/own_rewards.py [MODEL]`."""

import sys
from typing import Any

from datasets import Dataset

from prism_infer import Policy
from prism_train import TrainConfig, Trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEYWORDS = {"a baker": "bread", "a glacier": "ice", "a library": "book", "a rainbow": "light"}
PROMPTS = Dataset.from_list(
    [{"prompt": f"In one sentence, what is {thing}?", "keyword": keyword} for thing, keyword in KEYWORDS.items()]
)
# Enough to see it run on a laptop. A real run wants more prompts and steps.
SETTINGS: dict[str, Any] = {"max_steps": 4, "prompts_per_step": 2, "num_generations": 4, "max_completion_length": 32}


def mentions(completions: list[str], keyword: list[str], **columns: Any) -> list[float]:
    """A reward gets every column of the data set by name, and returns a score per completion."""
    return [float(word in text.lower()) for text, word in zip(completions, keyword, strict=True)]


def short(completions: list[str], **columns: Any) -> list[float]:
    return [1 / (1 + len(text.split()) / 10) for text in completions]


if __name__ == "__main__":
    config = TrainConfig(output_dir="runs/own-rewards", **SETTINGS)
    rewards = {"mentions": mentions, "short": short}
    policy = Policy.from_pretrained(Trainer(sys.argv[1] if sys.argv[1:] else MODEL, rewards, PROMPTS, config).train())
    for weights in ({"mentions": 1, "short": 0}, {"mentions": 0, "short": 1}):
        (reply,) = policy.generate(["In one sentence, what is a violin?"], weights, max_new_tokens=32)
        print(weights, repr(reply.text))
