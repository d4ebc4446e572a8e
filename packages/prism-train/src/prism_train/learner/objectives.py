"""What is minimised. An objective maps the branches' features [K,T,F] to sums over tokens, one of them "loss"."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from prism_core import branch_loss, kl_divergence, kl_estimate, mix
from prism_infer import Policy, PolicyConfig
from prism_train.learner.head import Head, kl_to, logprob_of
from prism_train.rollout.rollouts import MicroBatch
from prism_train.settings.config import TrainConfig

Objective = Callable[[MicroBatch, Tensor, Head], dict[str, Tensor]]

KL_TOKENS = 16  # per micro-batch, for the logged KL of each branch to the mixture


class Frozen:
    """A policy that is compared with, such as the base model or a teacher."""

    def __init__(self, policy: Policy, temperature: float) -> None:
        self.policy, self.head = policy, Head(policy.model, temperature, policy.model.dtype)

    @torch.no_grad()
    def features(self, batch: MicroBatch, coefficients: tuple[float, ...] = (1.0,)) -> Tensor:
        """The mixture's. -> [T,F]."""
        lanes = [branch for branch, coefficient in enumerate(coefficients) if coefficient]
        batch = dataclasses.replace(batch, prefix_length=self.policy.config.prefix_length)
        features = batch.features(self.policy.model, self.policy.scaled_offsets[lanes])
        return mix(features, torch.tensor(coefficients)[lanes])


@dataclass(frozen=True)
class Reinforce:
    """The clipped loss of each branch (`branch`) or of the mixture (`frontier` and the baselines)."""

    config: TrainConfig
    policy: PolicyConfig
    reference: Frozen | None

    def __call__(self, batch: MicroBatch, features: Tensor, head: Head) -> dict[str, Tensor]:
        config, branches = self.config, len(features)
        positives = branches - self.policy.has_negative
        positive = (torch.arange(branches, device=features.device) < positives).float()[:, None]
        mixture = mix(features, batch.coefficients)
        if config.rule == "branch":
            if batch.old_logprobs is None:
                with torch.no_grad():
                    batch.old_logprobs = head.values(mixture, logprob_of(batch.tokens))
            share = positive.expand(features.shape[:2]).flatten()
            flat = features.flatten(0, 1)
            target = logprob_of(batch.tokens.repeat(branches))
            logprobs = head.values(flat, target, (flat.detach() * share[:, None], share)).view(branches, -1)
        else:
            shares = batch.coefficients * positive
            trained = (mix(features.detach(), shares), shares.sum(0))
            logprobs = head.values(mixture, logprob_of(batch.tokens), trained)[None]
            if batch.old_logprobs is None:
                batch.old_logprobs = logprobs[0].detach()
        high = config.epsilon_high or config.epsilon
        loss = branch_loss(logprobs, batch.old_logprobs, batch.advantages, epsilon=config.epsilon, epsilon_high=high)
        ratio = (logprobs.detach() - batch.old_logprobs).exp()
        clipped = torch.where(
            batch.advantages > 0, ratio > 1 + high, (ratio < 1 - config.epsilon) & (batch.advantages < 0)
        )
        sums = {"loss": loss.sum(), "clip_ratio": clipped.float().mean(0).sum(), "surprisal": -batch.old_logprobs.sum()}
        if self.reference:
            if batch.reference_logprobs is None:
                base = self.reference.features(batch)
                batch.reference_logprobs = self.reference.head.values(base, logprob_of(batch.tokens))
            held = logprobs[:positives]
            kl = kl_estimate(held, batch.reference_logprobs.expand_as(held)).sum()
            sums |= {"loss": sums["loss"] + config.beta * kl, "kl": kl / len(held)}
        return sums | (self._drift(features, mixture, head) if branches > 1 else {})

    def _drift(self, features: Tensor, mixture: Tensor, head: Head) -> dict[str, Tensor]:
        """Exact KL(branch ‖ mixture) on evenly spaced tokens. Its growth comes before text degrades."""
        tokens = len(mixture)
        spaced = slice(None, None, -(-tokens // KL_TOKENS))
        stacked = torch.cat([features[:, spaced].float(), mixture[None, spaced]])
        logprobs = head.logprobs(stacked.flatten(0, 1)).unflatten(0, stacked.shape[:2])
        return {
            f"branches/{branch.name}/kl_to_mixture": kl_divergence(own, logprobs[-1]).mean() * tokens
            for branch, own in zip(self.policy.branches, logprobs, strict=False)
        }


@dataclass(frozen=True)
class Imitate:
    """KL(student ‖ teacher's mixture) at every position of the student's own samples."""

    teacher: Frozen
    coefficients: tuple[float, ...]

    def __call__(self, batch: MicroBatch, features: Tensor, head: Head) -> dict[str, Tensor]:
        mixture = self.teacher.features(batch, self.coefficients)
        return {"loss": head.values(features[0], kl_to(lambda rows: self.teacher.head.logprobs(mixture[rows]))).sum()}


def supervise(batch: MicroBatch, features: Tensor, head: Head) -> dict[str, Tensor]:
    return {"loss": -head.values(features[0], logprob_of(batch.tokens)).sum()}
