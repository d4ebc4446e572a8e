"""Rewards as TRL calls them: `f(prompts=, completions=, completion_ids=, **columns) -> list[float | None]`."""

from prism_rewards.builtin.choice import choice_correctness, choice_format
from prism_rewards.builtin.tools import tool_correctness, tool_format, tool_length
from prism_rewards.convention import Reward, RewardError, bounded, bounds_of, completion_text
from prism_rewards.model import RewardModel
from prism_rewards.references import RewardSpec, load_reward
from prism_rewards.scoring import Scores, score
from prism_rewards.verl import from_verl

__all__ = [
    "Reward",
    "RewardError",
    "RewardModel",
    "RewardSpec",
    "Scores",
    "bounded",
    "bounds_of",
    "choice_correctness",
    "choice_format",
    "completion_text",
    "from_verl",
    "load_reward",
    "score",
    "tool_correctness",
    "tool_format",
    "tool_length",
]
