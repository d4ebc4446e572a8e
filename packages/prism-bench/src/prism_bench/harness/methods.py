"""The rows of the benchmark's tables."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

# How a row answers a weighting:
#   fixed       it cannot, so its one policy stands at all of them
#   decoded     its one run is decoded at the weights
#   calibrated  the same, at the strength that calibration finds on validation rows
#   soup        the single-reward runs' parameters are averaged by the weights
#   ensemble    the single-reward runs' logits are
#   retrained   a run is trained at the weights
Steering = Literal["fixed", "decoded", "calibrated", "soup", "ensemble", "retrained"]

BASE, SINGLE = "base", "single"

# What can be trained, and so tuned. With a single reward the baselines are all GRPO.
TRAINED: dict[str, Mapping[str, Any]] = {
    **{name: {"method": name} for name in ("grpo-sum", "grpo-product", "gdpo", "gd2po", "blend")},
    "prism": {"method": "prism", "update": "branch"},
    "frontier": {"method": "prism", "update": "frontier"},
    SINGLE: {"method": "grpo-sum"},
}


@dataclass(frozen=True)
class Method:
    """`trained` is the kind of run behind it, in TRAINED, or BASE."""

    title: str
    trained: str
    steering: Steering = "fixed"

    @property
    def is_own_run(self) -> bool:
        """Whether it is what that run gives by itself. The other rows exist only on a task that is steered."""
        return self.steering in ("fixed", "decoded")


METHODS = {
    "base": Method("Base model", BASE),
    "grpo-sum": Method("GRPO-Sum", "grpo-sum"),
    "grpo-product": Method("GRPO-Product", "grpo-product"),
    "gdpo": Method("GDPO", "gdpo"),
    "gd2po": Method("GD2PO", "gd2po"),
    "prism": Method("PRISM", "prism", "decoded"),
    "prism-calibrated": Method("Calibrated PRISM", "prism", "calibrated"),
    "frontier": Method("Frontier", "frontier", "decoded"),
    "blend": Method("Blend", "blend", "decoded"),
    "soups": Method("Rewarded Soups", SINGLE, "soup"),
    "mod": Method("MOD", SINGLE, "ensemble"),
    "grpo-sum-retrained": Method("Retrained GRPO-Sum", "grpo-sum", "retrained"),
    "gdpo-retrained": Method("Retrained GDPO", "gdpo", "retrained"),
    "gd2po-retrained": Method("Retrained GD2PO", "gd2po", "retrained"),
}
USUAL = [name for name in METHODS if name not in ("frontier", "gdpo-retrained", "gd2po-retrained")]


def title_of(trained: str) -> str:
    return "One reward" if trained == SINGLE else METHODS[trained].title
