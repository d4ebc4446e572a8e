"""How the learning rates change from step to step."""

import torch
from transformers import get_scheduler

from prism_train.settings.config import TrainConfig


def rate_factor(config: TrainConfig, step: int) -> float:
    """The share of the full rates at `step`, counted from 1: transformers' schedule, as a function of the step.

    Its warm-up starts at 0, which would throw the first rollouts away, so ours runs one step ahead of it.
    """
    name = "constant_with_warmup" if config.lr_scheduler_type == "constant" else config.lr_scheduler_type
    (factor,) = get_scheduler(name, torch.optim.SGD([torch.zeros(())]), config.warmup, config.max_steps).lr_lambdas
    return 1.0 if step == config.warmup else factor(step if step < config.warmup else step - 1)
