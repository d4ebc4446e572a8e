"""Paired differences, and the sentence under a table that says which of them are beyond noise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prism_bench.harness.measured import Grid, Measured, over_seeds
from prism_bench.harness.store import Store
from prism_train.internal import Table

COST_HEADER = ["Rollouts", "CPU s"]


@dataclass(frozen=True)
class Findings(Table):
    sentence: str = ""


def sentence(subject: str, standard: str, differences: Mapping[str, Measured]) -> str:
    """Such as "Avg is above GDPO's for A and B, below it for C, and within noise of it for D."."""
    estimates = {name: own.value for name, own in differences.items()}
    known = {name: own for name, own in estimates.items() if not isinstance(own, str) and own.half_width is not None}
    if not known:
        return "There is no difference with an interval here."
    clauses: list[str] = []
    for side, relation in ((1, "above"), (-1, "below"), (0, "within noise of")):
        if names := [name for name in known if differences[name].side == side]:
            clauses.append(f"{relation} {'it' if clauses else standard} for {listed(names)}")
    of_rows = any(value.over == "rows" for value in known.values())
    caveat = " (one seed: the noise is that of the test rows, and not of training)" if of_rows else ""
    return f"{subject} is {'; '.join(clauses)}{caveat}."


def listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def against(anchor: str, scores: Mapping[str, Measured]) -> dict[str, Measured]:
    """Each other row's score minus the anchor's."""
    return {title: score - scores[anchor] for title, score in scores.items() if title != anchor}


def cost(store: Store, paid: Grid) -> list[Any]:
    """Of one seed, on average. Loading, the shared warm start and tuning are left out."""

    def total(key: str) -> str:
        figure = over_seeds(store, paid, lambda _, results: sum(result[key] for result in results))
        return figure.missing or f"{figure.mean:.{int(key == 'cpu_s' and figure.mean < 100)}f}"

    return [total("rollouts"), total("cpu_s")]
