"""What the report's figures share."""

import math
from collections.abc import Sequence
from typing import Any

from prism_bench.harness.profile import METHODS
from prism_bench.harness.study import Measured, Study
from prism_train.internal import COLOURS

DOMINANT, OTHERS = 0.55, 0.25  # the weights of the paper's Figure 5


def trained_methods(study: Study) -> list[str]:
    return [method for method in study.profile.methods if method != "base"]


def steerable_methods(study: Study) -> list[str]:
    return [method for method in trained_methods(study) if METHODS[method][1]["method"] == "prism"]


def style_of(method: str) -> dict[str, Any]:
    return {"label": METHODS[method][0], "color": COLOURS[(list(METHODS).index(method) - 1) % len(COLOURS)]}


def bars(values: Sequence[Measured]) -> tuple[list[float], list[float]]:
    """Means and interval half-widths; what is missing is not drawn."""
    return (
        [math.nan if isinstance(m.value, str) else m.value.mean for m in values],
        [0 if isinstance(m.value, str) else m.value.half_width or 0 for m in values],
    )


def favouring(name: str, names: Sequence[str]) -> dict[str, float]:
    return {other: DOMINANT if other == name else OTHERS for other in names}
