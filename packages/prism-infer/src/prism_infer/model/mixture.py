"""Composing a policy's branches, for decoding and training alike."""

from torch import Tensor

from prism_core import compose_logits


def compose_branches(features: Tensor, coefficients: Tensor, *, has_negative: bool) -> Tensor:
    """The mixture's features, from the branches' [K,...,F] and their coefficients [K] or [K,...]: α, then −γ."""
    if not has_negative:
        return compose_logits(features, None, coefficients, 0.0)
    return compose_logits(features[:-1], features[-1], coefficients[:-1], -coefficients[-1])
