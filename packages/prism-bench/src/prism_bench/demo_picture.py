"""The demo's picture: each method's replies as the weights move, beside the base model's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prism_train.internal import COLOURS, panels

THOROUGH_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
BASE_COLOUR = COLOURS[-1]

Results = dict[str, dict[str, dict[str, Any]]]  # by test, then by weighting, with the base model last


def draw_tradeoff(by_method: Mapping[str, Results], path: Path) -> None:
    """Length on each test, and the two rewards on the first."""
    figure, (*lengths, front) = panels(3, width=3.8)
    bases = {test: own["base model"] for test, own in next(iter(by_method.values())).items()}
    first = next(iter(bases))
    for colour, (method, results) in zip(COLOURS, by_method.items(), strict=False):
        for axis, test in zip(lengths, bases, strict=True):
            tokens = [result["length"] for result in results[test].values()][:-1]
            axis.plot(THOROUGH_SHARES, tokens, marker="o", color=colour, label=method if test == first else None)
        points = [(result["brief"], result["thorough"]) for result in results[first].values()][:-1]
        front.plot(*zip(*points, strict=True), marker="o", color=colour)
        for label, point in (("0", points[0]), ("1", points[-1])):
            front.annotate(label, point, (5, 4), textcoords="offset points", color=colour)
    for axis, (test, base) in zip(lengths, bases.items(), strict=True):
        axis.axhline(base["length"], color=BASE_COLOUR, linestyle="--", label="base model" if test == first else None)
        axis.set(title=f"Length, {test}", xlabel="weight on thorough", ylabel="tokens", xticks=THOROUGH_SHARES)
        axis.set_ylim(bottom=0)
    base_point = (bases[first]["brief"], bases[first]["thorough"])
    front.plot(*base_point, "s", color=BASE_COLOUR)
    front.annotate("base model", base_point, (0, -14), textcoords="offset points", color=BASE_COLOUR, ha="center")
    front.set(title=f"Rewards, {first}", xlabel="brief", ylabel="thorough")
    front.margins(0.12)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)
