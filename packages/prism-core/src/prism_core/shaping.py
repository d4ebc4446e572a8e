"""What each of PRISM's branches learns from: the paper's shaped advantages (§3.1), and Table 5's alternatives."""

from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from prism_core.tensors import check_groups, check_shape, widen

NegativeWeighting = Literal["soft_conjunction", "max", "logavgexp", "mean"]


def positive_advantages(advantages: Tensor, offset: float = 0.5) -> Tensor:
    """Ãₖ = σ(Âₖ) − c, one per positive branch, from `group_advantages`. [B,G,N] -> [B,G,N].

    The paper leaves c open. 0.5 is the only value that gives a constant group, or a missing reward, no advantage.
    """
    check_groups("advantages", advantages)
    return widen(advantages).sigmoid() - offset


def negative_advantages(
    advantages: Tensor,
    weighting: NegativeWeighting = "soft_conjunction",
    *,
    offset: float = 0.5,
    mask: Tensor | None = None,
) -> Tensor:
    """Ã⁻ = c − (Πₖ σ(Âₖ))^(1/N): high where a completion fails any one reward. [B,G,N] -> [B,G].

    Table 5's alternatives have no offset. max: −maxₖ Âₖ;  mean: −meanₖ Âₖ;  logavgexp: −log meanₖ exp(Âₖ). The last
    is our reading, since the paper prints the logarithm of a signed number.

    Args:
        advantages: Â, from `group_advantages`.
        mask: [B,G,N], false where a reward is missing. It is then left out, and N counts the others (ours). A
            completion without any reward gets 0.
    """
    check_groups("advantages", advantages)
    if weighting not in get_args(NegativeWeighting):
        raise ValueError(f"weighting must be one of {get_args(NegativeWeighting)}, got {weighting!r}")
    present = ~advantages.isnan()
    if mask is not None:
        check_shape("mask", mask, advantages.shape)
        present = present & mask.bool()
    scores, scored = torch.where(present, widen(advantages), 0), present.any(-1)
    counted = present | ~scored[..., None]  # so that nothing below is empty

    def mean(terms: Tensor) -> Tensor:
        return torch.where(counted, terms, 0).sum(-1) / counted.sum(-1)

    if weighting == "soft_conjunction":
        # In logarithms, as a product of many factors underflows, and from σ(0) = ½, so that Â = 0 gives exactly ½.
        result = offset - 0.5 * mean(F.logsigmoid(scores) - F.logsigmoid(torch.zeros_like(scores))).exp()
    elif weighting == "mean":
        result = -mean(scores)
    else:
        scores = torch.where(counted, scores, -torch.inf)
        largest = scores.amax(-1)
        result = -largest if weighting == "max" else -largest - mean((scores - largest[..., None]).exp()).log()
    return torch.where(scored, result, 0)
