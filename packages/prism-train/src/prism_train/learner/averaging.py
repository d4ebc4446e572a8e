"""How much each completion's tokens count in an update's loss, by TRL's `loss_type` and its mask."""

import torch
from torch import Tensor

from prism_train.ranks.cluster import Cluster
from prism_train.rollout.rollouts import Rollouts
from prism_train.settings.config import TrainConfig


def loss_weights(rollouts: Rollouts, config: TrainConfig, cluster: Cluster) -> Tensor | None:
    """The factors [B,G] with which the mean over all ranks' tokens is that loss. None if they are all 1."""
    if config.loss_type == "dapo" and not config.mask_truncated_completions:
        return None
    lengths = torch.tensor([list(map(len, group.completions)) for group in rollouts.groups], dtype=torch.float64)
    masks = config.mask_truncated_completions and rollouts.finished is not None
    counted = torch.ones_like(lengths) * (rollouts.finished if masks else 1)  # type: ignore[operator]
    own = (lengths.sum().item(), (lengths * counted).sum().item(), lengths.numel())
    tokens, counted_tokens, completions = map(sum, zip(*cluster.gather(own), strict=True))
    divisors: dict[str, Tensor | float] = {
        "dapo": max(1, counted_tokens),
        "grpo": completions * lengths,
        "dr_grpo": completions * config.max_completion_length,
    }
    return (counted * tokens / divisors[config.loss_type]).float()
