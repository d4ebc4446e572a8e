"""Composing branches in logit space."""

from collections.abc import Sequence

import torch
from torch import Tensor

from prism_core.tensors import check_shape, widen


def _weighted_sum(branches: Tensor, coefficients: Tensor, name: str) -> Tensor:
    """Σₖ cₖ·xₖ over logits or hidden states, in at least float32.

    Args:
        branches: [K,...,V].
        coefficients: [K], or [K,B,...] with any leading axes of `branches`, for weights per row.
    """
    check_shape(name, coefficients, *[branches.shape[:rank] for rank in range(1, branches.ndim)])
    branches = widen(branches)
    trailing = (1,) * (branches.ndim - coefficients.ndim)
    return (branches * coefficients.to(branches).reshape(*coefficients.shape, *trailing)).sum(0)


def compose_logits(
    positive: Tensor, negative: Tensor | None, alpha: Tensor | Sequence[float], gamma: Tensor | float
) -> Tensor:
    """z* = Σₖ αₖ·z⁺ₖ − γ·z⁻ (the paper's), in at least float32. Nothing is rescaled: see `mixture_alpha`.

    Apply token masks afterwards, since −γ turns −inf into +inf. Where Σα − γ = 1 and the head is affine, composing
    the last hidden states and projecting once gives the same logits.

    Args:
        positive: [N,...,V].
        negative: [...,V], or None if there is no negative branch.
        alpha: [N], or [N,B,...] for weights per row.
        gamma: a number, or [B,...] per row.
    """
    positive = widen(positive)
    composed = _weighted_sum(positive, torch.as_tensor(alpha, dtype=positive.dtype, device=positive.device), "alpha")
    if negative is None:
        return composed
    check_shape("negative", negative, positive.shape[1:])
    gamma = torch.as_tensor(gamma, dtype=positive.dtype, device=positive.device)
    return composed - _weighted_sum(negative[None], gamma[None], "gamma")


def mixture_alpha(weights: Tensor, gamma: float) -> Tensor:
    """α = (1 + γ)·w / Σw along the last axis, so that Σα − γ = 1 (Equation 6); any other sum acts as a temperature."""
    weights = widen(weights)
    return (1 + gamma) * weights / weights.sum(-1, keepdim=True)


def sample_weights(prompts: int, rewards: int, concentration: float, *, seed: int | None = None) -> Tensor:
    """Draw [B,N] weights from a symmetric Dirichlet (ours). A seed leaves the global generator untouched."""
    if not concentration > 0:
        raise ValueError(f"concentration must be positive, got {concentration}")
    dirichlet = torch.distributions.Dirichlet(torch.full((rewards,), concentration, dtype=torch.float64))
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        return dirichlet.sample((prompts,)).float()
