"""Advantages from grouped rewards. NaN marks a missing reward; results are at least float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from prism_core.tensors import check_groups, check_shape, widen

Weights = Tensor | Sequence[float] | None

_ROUNDING = 1e-5  # a reward at its group's mean has no sign, whichever way its z-score was rounded


def _center(values: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """x − mean, with 0 for NaN, and how many values there are."""
    values = widen(values)
    present = ~values.isnan()
    # Measured from one of its own members, a constant group is exactly zero before any rounding.
    anchor = torch.where(present, values, -torch.inf).amax(dim, keepdim=True).detach()
    shifted = torch.where(present, values - anchor, 0)
    count = present.sum(dim, keepdim=True)
    return torch.where(present, shifted - shifted.sum(dim, keepdim=True) / count.clamp(min=1), 0), count


def _standardize(values: Tensor, dim: int) -> Tensor:
    """z(x) = (x − mean) / (std + 1e-4) along `dim`, with Bessel's correction, as in TRL.

    NaNs are left out and get 0. Constant values, or fewer than two, give exact zeros and finite gradients.
    """
    centered, count = _center(values, dim)
    std = torch.linalg.vector_norm(centered, dim=dim, keepdim=True) / (count - 1).clamp(min=1).to(centered).sqrt()
    return centered / (std + 1e-4)


def _fill_missing(terms: Tensor, present: Tensor, neutral: float) -> Tensor:
    """Give each absent term [B,G,N] its group's mean, or `neutral` if the whole group lacks it."""
    terms = widen(terms)
    anchor = torch.where(present, terms, -torch.inf).amax(1, keepdim=True).detach()
    anchor = torch.where(present.any(1, keepdim=True), anchor, neutral)
    spread = torch.where(present, terms - anchor, 0).sum(1, keepdim=True)
    return torch.where(present, terms, anchor + spread / present.sum(1, keepdim=True).clamp(min=1))


def _standardize_scored(values: Tensor, present: Tensor) -> Tensor:
    """z within each group of `values` [B,G], leaving out completions that have no reward at all."""
    return _standardize(torch.where(present.any(-1), values, torch.nan), 1)


def _weighted(terms: Tensor, weights: Weights) -> Tensor:
    if weights is None:
        return terms
    weights = torch.as_tensor(weights, dtype=terms.dtype, device=terms.device)
    check_shape("weights", weights, (terms.shape[2],), (terms.shape[0], terms.shape[2]))
    return terms * weights.unsqueeze(-2)


def _weighted_sum(terms: Tensor, weights: Weights) -> Tensor:
    return _weighted(terms, weights).sum(-1)


def group_advantages(rewards: Tensor) -> Tensor:
    """Âₖ = z(rₖ) within each group (the paper's Equation 2). [B,G,N] -> [B,G,N]."""
    check_groups("rewards", rewards)
    return _standardize(rewards, 1)


def sum_advantages(rewards: Tensor, weights: Weights = None) -> Tensor:
    """GRPO-Sum: z(Σₖ wₖrₖ). [B,G,N] -> [B,G]; `weights` is [N] or [B,N], and 1 if left out."""
    check_groups("rewards", rewards)
    present = ~rewards.isnan()
    return _standardize_scored(_weighted_sum(_fill_missing(rewards, present, 0.0), weights), present)


def product_advantages(rewards: Tensor) -> Tensor:
    """GRPO-Product: z(Πₖ rₖ), for rewards already in [0, 1]. The formula is ours. [B,G,N] -> [B,G]."""
    check_groups("rewards", rewards)
    if not torch.compiler.is_compiling() and ((rewards < 0) | (rewards > 1)).any():
        raise ValueError("rewards must lie in [0, 1] for a product: map each by its bounds or a sigmoid first")
    present = ~rewards.isnan()
    return _standardize_scored(_fill_missing(rewards, present, 1.0).prod(-1), present)


def gdpo_advantages(rewards: Tensor, weights: Weights = None) -> Tensor:
    """GDPO: Σₖ wₖ·z(rₖ), standardised over all completions, as TRL's `normalize_then_sum`. [B,G,N] -> [B,G].

    Gather every rank's rewards first: the second standardisation spans the whole step.
    """
    summed = _weighted_sum(group_advantages(rewards), weights)
    scored = torch.where(rewards.isnan().all(-1), torch.nan, summed)
    return _standardize(scored.flatten(), 0).view_as(summed)


def gd2po_advantages(rewards: Tensor, weights: Weights = None, *, threshold: float = 1.0) -> Tensor:
    """GD2PO (Liu et al., arXiv 2606.16771): GDPO on the completions whose rewards agree. [B,G,N] -> [B,G].

    With aₖ = wₖ·z(rₖ), a completion is kept if |Σₖ aₖ| ≥ threshold·Σₖ|aₖ|. Each kept sum is multiplied by the share of
    its group that is kept, and then standardised over the step's kept completions. The others get 0. The weights are
    ours, and so is standardising over completions, as in `gdpo_advantages`, and not over tokens.

    Args:
        threshold: 1 is the authors' Hard rule, which drops a completion if any two signs differ. Below 1 it is their
            SNR rule, and 0 is GDPO.
    """
    if not 0 <= threshold <= 1:
        raise ValueError(f"threshold must be from 0 to 1, got {threshold}")
    terms = _weighted(group_advantages(rewards), weights)
    summed, scored = terms.sum(-1), ~rewards.isnan().all(-1)
    kept = scored & (summed.abs() >= threshold * terms.abs().sum(-1) - _ROUNDING)
    share = kept.sum(1, keepdim=True).to(summed) / scored.sum(1, keepdim=True).clamp(min=1)
    return _standardize(torch.where(kept, share * summed, torch.nan).flatten(), 0).view_as(summed)


def group_variance(rewards: Tensor) -> Tensor:
    """Each reward's variance within groups, averaged over the groups that have two scores; else 0. [B,G,N] -> [N]."""
    check_groups("rewards", rewards)
    centered, count = _center(rewards, 1)
    return centered.square().sum((0, 1)) / (count - 1).clamp(min=0).sum((0, 1)).clamp(min=1)


def pooled_advantages(rewards: Tensor, weights: Weights, variance: Tensor) -> Tensor:
    """z(Σₖ wₖ·rₖ/σₖ), with each σₖ² pooled over many groups (ours). [B,G,N] -> [B,G].

    Standardised group by group, two opposed rewards cancel exactly, so the larger weight wins outright and the policy
    runs to an end of the trade-off. A common scale keeps their curvature, and with it an optimum in between.

    Args:
        weights: [N] or [B,N].
        variance: [N], such as the mean of `group_variance` over the latest steps. A reward with 0 is left out.
    """
    check_groups("rewards", rewards)
    check_shape("variance", variance, rewards.shape[2:])
    present = ~rewards.isnan()
    centered = _center(rewards, 1)[0]
    scale = torch.where(variance > 0, variance.detach().rsqrt(), 0).to(centered)
    return _standardize_scored(_weighted_sum(centered * scale, weights), present)
