"""Per-token losses. Callers sum them over real tokens and divide once, by the whole step's token count."""

import math

import torch
from torch import Tensor

from prism_core.tensors import check_shape, widen

_OVERFLOW = 1e9


def token_logprobs(logits: Tensor, tokens: Tensor, *, temperature: float = 1.0) -> Tensor:
    """log softmax(z / temperature)[y]. [...,V] and [...] -> [...]."""
    check_shape("tokens", tokens, logits.shape[:-1])
    return (widen(logits) / temperature).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def clipped_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    *,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    max_ratio: float = 3.0,
) -> Tensor:
    """GRPO's loss −min(ρA, clip(ρ, 1 − ε, 1 + ε_high)·A), with ρ = π(y) / π_old(y).

    The clip leaves ρ unbounded where A < 0, so ρ is capped at `max_ratio` (ours). Gradient reaches `logprobs`
    only. With the mixture's log-probs and `pooled_advantages`, this is the `frontier` update.

    Args:
        logprobs, old_logprobs: [...,T].
        advantages: [...] per completion, or [...,T] per token.
    """
    check_shape("old_logprobs", old_logprobs, logprobs.shape)
    check_shape("advantages", advantages, logprobs.shape[:-1], logprobs.shape)
    advantages = (advantages if advantages.ndim == logprobs.ndim else advantages[..., None]).detach()
    high = 1 + (epsilon if epsilon_high is None else epsilon_high)
    ratio = (widen(logprobs) - widen(old_logprobs).detach()).clamp(max=math.log(max(max_ratio, high))).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - epsilon, high) * advantages)


def branch_loss(
    logprobs: Tensor,
    mixture_logprobs: Tensor,
    advantages: Tensor,
    *,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
) -> Tensor:
    """PRISM's loss (Equations 12 and 13): `clipped_loss` with ρ = πₖ(y) / π*_old(y), summed over branches.

    The denominator is the mixture that sampled the token. As in the paper ρ has no cap, short of overflowing.

    Args:
        logprobs: [K,...,T], each branch's.
        mixture_logprobs: [...,T].
        advantages: [K,...] per completion, or [K,...,T] per token.

    Returns:
        [...,T].
    """
    check_shape("mixture_logprobs", mixture_logprobs, logprobs.shape[1:])
    old = mixture_logprobs.expand_as(logprobs)
    losses = clipped_loss(logprobs, old, advantages, epsilon=epsilon, epsilon_high=epsilon_high, max_ratio=_OVERFLOW)
    return losses.sum(0)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """GRPO's estimate of KL(π ‖ π_ref) from sampled tokens: exp(d) − d − 1, with d = log π_ref − log π."""
    check_shape("reference_logprobs", reference_logprobs, logprobs.shape)
    difference = (widen(reference_logprobs).detach() - widen(logprobs)).clamp(max=20)
    return difference.expm1() - difference


def kl_divergence(logits: Tensor, other_logits: Tensor) -> Tensor:
    """Exact KL(softmax(logits) ‖ softmax(other_logits)). [...,V] twice -> [...]."""
    check_shape("other_logits", other_logits, logits.shape)
    logprobs = widen(logits).log_softmax(-1)
    return (logprobs.exp() * (logprobs - widen(other_logits).log_softmax(-1))).sum(-1)
