"""The maths of PRISM. Axes: B prompts, G completions, N rewards, K branches, T tokens, V vocabulary."""

from prism_core.advantages import (
    gd2po_advantages,
    gdpo_advantages,
    group_advantages,
    group_variance,
    pooled_advantages,
    product_advantages,
    sum_advantages,
)
from prism_core.losses import branch_loss, clipped_loss, kl_divergence, kl_estimate, token_logprobs
from prism_core.mixture import compose_logits, mixture_alpha, sample_weights
from prism_core.shaping import NegativeWeighting, negative_advantages, positive_advantages

__all__ = [
    "NegativeWeighting",
    "branch_loss",
    "clipped_loss",
    "compose_logits",
    "gd2po_advantages",
    "gdpo_advantages",
    "group_advantages",
    "group_variance",
    "kl_divergence",
    "kl_estimate",
    "mixture_alpha",
    "negative_advantages",
    "pooled_advantages",
    "positive_advantages",
    "product_advantages",
    "sample_weights",
    "sum_advantages",
    "token_logprobs",
]
