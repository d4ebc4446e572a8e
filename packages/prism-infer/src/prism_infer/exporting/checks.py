"""What can be exported. It imports no torch, so that a mistake is answered at once."""

from prism_infer.errors import PrismError
from prism_infer.policy.config import PolicyConfig, Weights


def export_scales(config: PolicyConfig, weights: Weights, strength: float | None) -> tuple[float, ...]:
    """The scale of each reward's adapter; a baseline has none."""
    if len(config.branches) > 1 or config.branches[0].role != "shared" or config.inserted_ids:
        raise PrismError(
            "a PRISM policy mixes branches, so no plain model equals it. Use prism-train distill: with --weights it "
            "trains a plain model, and without them a blend policy, which exports at any weights"
        )
    return config.split(config.coefficients(weights, strength=strength))[1]
