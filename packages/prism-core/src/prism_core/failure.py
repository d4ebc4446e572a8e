"""The negative branch's advantage. The names are the paper's; the formulas are ours."""

import math
from typing import Literal, get_args

import torch
from torch import Tensor

from prism_core.advantages import fill_missing, standardize_scored
from prism_core.tensors import check_groups, check_shape, widen

NegativeWeighting = Literal["soft_conjunction", "max", "logavgexp", "mean"]


def failure_scores(
    advantages: Tensor,
    weighting: NegativeWeighting = "soft_conjunction",
    *,
    mask: Tensor | None = None,
    tau: float = 1.0,
    sharpness: float = 5.0,
) -> Tensor:
    """How badly each completion fails, from the successes sₖ = σ(Aₖ/τ) and failures fₖ = 1 − sₖ.

    soft_conjunction: 1 − Πₖsₖ;  max: maxₖfₖ;  mean: meanₖfₖ;  logavgexp: log(meanₖ exp(λfₖ))/λ, λ = `sharpness`.

    Args:
        advantages: [B,G,N], from `group_advantages`.
        mask: [B,G,N], false where the reward is missing. Such a term takes its group's mean success.

    Returns:
        [B,G], in [0, 1].
    """
    check_groups("advantages", advantages)
    if weighting not in get_args(NegativeWeighting):
        raise ValueError(f"weighting must be one of {get_args(NegativeWeighting)}, got {weighting!r}")
    if not (tau > 0 and sharpness > 0):
        raise ValueError(f"tau and sharpness must be positive, got {tau} and {sharpness}")
    present = _present(advantages, mask)
    success = fill_missing(torch.sigmoid(widen(torch.where(present, advantages, 0)) / tau), present, 0.5)
    failure = 1 - success
    if weighting == "soft_conjunction":
        return 1 - success.prod(-1)
    if weighting == "logavgexp":
        return ((sharpness * failure).logsumexp(-1) - math.log(failure.shape[-1])) / sharpness
    return failure.amax(-1) if weighting == "max" else failure.mean(-1)


def negative_advantages(
    advantages: Tensor,
    weighting: NegativeWeighting = "soft_conjunction",
    *,
    mask: Tensor | None = None,
    tau: float = 1.0,
    sharpness: float = 5.0,
) -> Tensor:
    """A⁻ = z(F), with F from `failure_scores`: high for the group's worst completions. [B,G,N] -> [B,G]."""
    # F crowds against 1 as rewards are added, where float32 would leave little but rounding to standardise.
    precise = advantages if advantages.device.type == "mps" else advantages.double()
    failure = failure_scores(precise, weighting, mask=mask, tau=tau, sharpness=sharpness)
    return standardize_scored(failure, _present(advantages, mask)).to(widen(advantages).dtype)


def _present(advantages: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return ~advantages.isnan()
    check_shape("mask", mask, advantages.shape)
    return mask.bool() & ~advantages.isnan()
