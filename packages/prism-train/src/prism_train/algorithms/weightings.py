"""Drawing the trade-off at which each prompt of a step is sampled."""

from collections.abc import Mapping

import torch
from torch import Tensor

from prism_core import sample_weights
from prism_infer.internal import derive_seed
from prism_train.settings.config import TrainConfig


def places(config: TrainConfig, step: int) -> Tensor:
    """How many prompts of the run come before each of the step's. -> [B]."""
    return torch.arange((step - 1) * config.prompts_per_step, step * config.prompts_per_step)


def draw_weights(config: TrainConfig, shares: Mapping[str, float], step: int) -> Tensor:
    """The default `shares`, or a Dirichlet's draw of what the rewards that are always on leave. -> [B,N]."""
    before = places(config, step).double()
    default = torch.tensor(list(shares.values())).expand(len(before), -1)
    if not config.concentration:
        return default.double()
    free = [index for index, name in enumerate(shares) if name not in config.always_on]
    left = 1 - sum(share for name, share in shares.items() if name in config.always_on)
    drawn, seed = default.clone(), derive_seed(config.seed, "weights", step)
    drawn[:, free] = left * sample_weights(len(before), len(free), config.concentration, seed=seed)
    at_default = ((before + 1) * config.default_weight_share).floor() > (before * config.default_weight_share).floor()
    return torch.where(at_default[:, None], default, drawn).double()
