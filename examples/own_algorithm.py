"""A new advantage rule: judge each completion by its worst reward. Run `python examples/own_algorithm.py`."""

import sys

from own_rewards import MODEL, PROMPTS, SETTINGS, mentions, short
from torch import Tensor

from prism_core import group_advantages
from prism_train import Algorithm, TrainConfig, Trainer


class WorstReward(Algorithm):
    def advantages(self, rewards: Tensor, weights: Tensor) -> Tensor:
        worst = group_advantages(rewards).amin(-1)  # [B,G,N] -> [B,G]
        return worst - worst.mean(1, keepdim=True)


if __name__ == "__main__":
    config = TrainConfig(output_dir="runs/own-algorithm", **SETTINGS)
    rewards = {"mentions": mentions, "short": short}
    trainer = Trainer(sys.argv[1] if sys.argv[1:] else MODEL, rewards, PROMPTS, config, algorithm=WorstReward())
    print("The policy is in", trainer.train())
