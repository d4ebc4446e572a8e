"""What is minimised: RL's clipped loss, distillation's KL, and the warm start's likelihood."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from prism_core import branch_loss, clipped_loss, kl_divergence, kl_estimate
from prism_infer import Branch
from prism_train.learner.frozen import Frozen
from prism_train.learner.head import Mix, kl_to
from prism_train.learner.routing import Forward
from prism_train.settings.config import TrainConfig

KL_TOKENS = 16  # per micro-batch, for the logged KL of each branch to the mixture


@dataclass(frozen=True)
class Reinforce:
    """The clipped loss: of each branch if it has its own advantage, and otherwise of the mixture."""

    config: TrainConfig
    branches: Sequence[Branch]

    def __call__(self, forward: Forward) -> dict[str, Tensor]:
        config, batch = self.config, forward.batch
        each_branch = len(batch.advantages) > 1
        logprobs = forward.branch_logprobs() if each_branch else forward.mixture_logprobs()[None]
        old = batch.old_logprobs
        if old is None:  # the only update on these rollouts, so the weights are still those that sampled them
            with torch.no_grad():
                old = forward.mixture_logprobs() if each_branch else logprobs[0].detach()
        low, high = config.epsilon, config.epsilon_high or config.epsilon
        own = (
            old + batch.completion_means(logprobs - old) if config.importance_sampling_level == "sequence" else logprobs
        )
        ratio, counts = (own.detach() - old).exp(), 1 if batch.loss_weights is None else batch.loss_weights
        clipped = ((ratio > 1 + high) & (batch.advantages > 0)) | ((ratio < 1 - low) & (batch.advantages < 0))
        if each_branch:
            losses = branch_loss(own, old, batch.advantages, epsilon=low, epsilon_high=high)
        else:
            losses = clipped_loss(own[0], old, batch.advantages[0], epsilon=low, epsilon_high=high)
        sums = {
            "loss": (counts * losses).sum(),
            "clip_ratio": clipped.float().mean(0).sum(),
            "surprisal": -old.sum(),
        }
        if batch.sampler_logprobs is not None:
            sums["sampler_logprob_gap"] = (old - batch.sampler_logprobs).abs().sum()
        if batch.reference_logprobs is not None:
            held = logprobs[: forward.positives]
            kl = kl_estimate(held, batch.reference_logprobs.expand_as(held))
            kl = kl * (held - old).exp() if config.use_bias_correction_kl else kl
            sums |= {"loss": sums["loss"] + config.beta * (counts * kl).sum(), "kl": kl.sum() / len(held)}
        return sums | (self._drift(forward) if len(self.branches) > 1 else {})

    def _drift(self, forward: Forward) -> dict[str, Tensor]:
        """Exact KL(branch ‖ mixture) on evenly spaced tokens. Its growth comes before text degrades."""
        tokens = len(forward.batch.tokens)
        spaced = forward.mixture.part(slice(None, None, math.ceil(tokens / KL_TOKENS)))
        own = forward.head.logprobs(Mix.of(spaced.features.flatten(0, 1))).unflatten(0, spaced.factors.shape)
        mixture = forward.head.logprobs(spaced)
        return {
            f"branches/{branch.name}/kl_to_mixture": kl_divergence(logprobs, mixture).mean() * tokens
            for branch, logprobs in zip(self.branches, own, strict=True)
        }


@dataclass(frozen=True)
class Imitate:
    """KL(student ‖ teacher) at every position of the student's own samples."""

    teacher: Frozen

    def __call__(self, forward: Forward) -> dict[str, Tensor]:
        taught = self.teacher.mix(forward.batch)
        target = kl_to(lambda rows: self.teacher.head.logprobs(taught.part(rows)))
        return {"loss": forward.head.values(forward.mixture, target).sum()}


def supervise(forward: Forward) -> dict[str, Tensor]:
    return {"loss": -forward.mixture_logprobs().sum()}
