"""What the report's figures share."""

from collections.abc import Sequence
from typing import Any

from prism_bench.harness.measured import Measured
from prism_bench.harness.methods import METHODS
from prism_train.internal import COLOURS

BLUE, ORANGE, GREEN, PINK, SKY, RED, GREY = COLOURS

# A row has the colour of the kind of run behind it.
_LOOKS = {
    "base": (GREY, "X", "-"),
    "grpo-sum": (BLUE, "s", "-"),
    "grpo-product": (SKY, "D", "-"),
    "gdpo": (GREEN, "^", "-"),
    "gd2po": (PINK, "v", "-"),
    "prism": (ORANGE, "o", "-"),
    "prism-calibrated": (ORANGE, "o", "--"),
    "frontier": ("black", "o", "-"),
    "blend": (RED, "o", "-"),
    "soups": (GREY, "o", "--"),
    "mod": (GREY, "+", "-."),
    "grpo-sum-retrained": (BLUE, "s", ":"),
    "gdpo-retrained": (GREEN, "^", ":"),
    "gd2po-retrained": (PINK, "v", ":"),
}


def colour_of(method: str) -> dict[str, Any]:
    return {"label": METHODS[method].title, "color": _LOOKS[method][0]}


def style_of(method: str) -> dict[str, Any]:
    return colour_of(method) | {"marker": _LOOKS[method][1], "linestyle": _LOOKS[method][2]}


def bars(values: Sequence[Measured]) -> tuple[list[float], list[float]]:
    """Means and interval half-widths; what is missing is not drawn."""
    estimates = [measured.value for measured in values]
    return [measured.mean for measured in values], [0 if isinstance(e, str) else e.half_width or 0 for e in estimates]
