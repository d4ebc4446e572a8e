"""prism-core's advantages in TRL's own GRPOTrainer. Run `python examples/inside_trl.py`; it needs `trl`.

This gives TRL another way to weigh rewards: each is divided by its spread over the whole run, so that opposed rewards
settle on a compromise. The result is one ordinary model at one trade-off, which cannot be steered afterwards. It is not
PRISM, which needs a branch per reward and their mixed logits while sampling, and neither TRL nor vLLM can do that.
"""

import sys
from typing import Any

import torch
from own_rewards import MODEL, PROMPTS, mentions, short
from trl import GRPOConfig, GRPOTrainer

from prism_core import group_variance, pooled_advantages


class PooledTrainer(GRPOTrainer):
    total_variance, batches = torch.zeros(()), 0  # TRL's checkpoints do not hold these

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.latest_rewards = super()._calculate_rewards(*args, **kwargs)  # of all ranks, [B·G,N]
        return self.latest_rewards

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        if self.model.training:
            rewards = self.latest_rewards.unflatten(0, (-1, self.num_generations))
            self.total_variance, self.batches = self.total_variance + group_variance(rewards), self.batches + 1
            advantages = pooled_advantages(rewards, self.reward_weights, self.total_variance / self.batches)
            batch["advantages"] = advantages.flatten().split(len(inputs))[self.accelerator.process_index]
        return batch


if __name__ == "__main__":
    sizes = {"max_steps": 4, "per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 24}
    on_cpu = not torch.cuda.is_available()
    config = GRPOConfig("runs/inside-trl", use_cpu=on_cpu, bf16=not on_cpu, report_to="none", **sizes)
    trainer = PooledTrainer(sys.argv[1] if sys.argv[1:] else MODEL, [mentions, short], config, PROMPTS)
    trainer.train()
    print("Each reward's pooled spread:", (trainer.total_variance / trainer.batches).sqrt().tolist())
