"""Not in the paper: one run steered by its weights, against GDPO retrained at them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import moocore
import numpy as np
from matplotlib.figure import Figure as Plot

from prism_bench.harness.cells import Cell
from prism_bench.harness.profile import METHODS
from prism_bench.harness.study import Measured, Study, Variant
from prism_bench.report.document import Section
from prism_bench.report.drawing import DOMINANT, OTHERS, bars, favouring, steerable_methods, style_of
from prism_infer import PrismError
from prism_train.internal import Table, panels

PARETO_SHARES = (0.1, 0.3, 0.5, 0.7, 0.9)


def _at_weights(study: Study, variant: Variant, sets: list[str], weights: dict[str, float]) -> list[list[Cell]]:
    """PRISM is decoded at the weights, and GDPO retrained at them."""
    if variant.method != "gdpo":
        return study.tests(variant, sets, weights)
    equal = len(set(weights.values())) == 1  # the main table's run
    return study.tests(replace(variant, settings={} if equal else {"reward_weights": weights}), sets)


def _title(method: str) -> str:
    return METHODS[method][0] + ", retrained" * (method == "gdpo")


def steering(study: Study) -> Section:
    gains: dict[str, dict[str, dict[str, Measured]]] = {}
    rows = []
    for task in study.profile.steered_tasks:
        recipe = study.last_recipe(task)
        names, first_set = list(study.recipe(task, recipe).rewards), [*study.task(task).tests][:1]
        for method in ("gdpo", *steerable_methods(study)):
            equal = study.tests(Variant(task, recipe, method), first_set)
            for name in names:
                weights = favouring(name, names)
                favoured = _at_weights(study, Variant(task, recipe, method), first_set, weights)
                pairs, metric = [a + b for a, b in zip(favoured, equal, strict=True)], f"rewards/{name}"
                gain = gains.setdefault(task, {}).setdefault(method, {})[name] = study.metric(pairs, metric, [1, -1])
                rows.append(
                    [
                        f"{task}: {_title(method)}: {name}",
                        study.metric(equal, metric),
                        study.metric(favoured, metric),
                        gain,
                    ]
                )

    def draw() -> Plot:
        figure, axes = panels(max(1, len(gains)))
        for axis, (task, methods) in zip(axes, gains.items(), strict=False):
            for index, (method, values) in enumerate(methods.items()):
                means, errors = bars(list(values.values()))
                style: dict[str, Any] = style_of(method) | {"label": _title(method) if axis is axes[0] else None}
                axis.bar(
                    np.arange(len(means)) + 0.21 * (index - (len(methods) - 1) / 2), means, 0.2, yerr=errors, **style
                )
                axis.set_xticks(range(len(means)), list(values))
            axis.set(title=task, ylabel="gain in the favoured reward")
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
        return figure

    table = Table(
        "Each reward on its task's first test set", ["Reward", "Equal weights", "Its weight dominant", "Gain"], rows
    )
    note = (
        f"Not in the paper. One reward at weight {DOMINANT} against {OTHERS} for each other, at strength 1. "
        "GDPO is retrained at those weights, which shows how much room the reward has."
    )
    return Section("The gain from a dominant weight", note, [table], ("steering", draw))


def pareto(study: Study) -> Section:
    task = study.profile.pareto_task
    recipe = study.last_recipe(task)
    names, sets = list(study.recipe(task, recipe).rewards), [*study.task(task).tests][:1]
    if len(names) != 2:
        raise PrismError(f"pareto_task must have two rewards, and {task!r} has {len(names)}")
    weightings = [{names[0]: share, names[1]: round(1 - share, 6)} for share in PARETO_SHARES]
    fronts = {
        method: [_at_weights(study, Variant(task, recipe, method), sets, weights) for weights in weightings]
        for method in ("gdpo", *steerable_methods(study))
    }
    by_seed = {
        method: [[row[0] for row in rows] for rows in zip(*front, strict=True)] for method, front in fronts.items()
    }

    def points(results: Sequence[dict[str, Any]]) -> np.ndarray:
        return np.array([[result["metrics"][f"rewards/{name}"][0] for name in names] for result in results])

    # The corner is just below the worst score in the figure, so that area which every method covers does not count.
    seen = points([r for grid in by_seed.values() for row in grid for cell in row if (r := study.store.result(cell))])
    corner = seen.min(0) - 0.1 * np.ptp(seen, axis=0) - 1e-9 if len(seen) else np.zeros(2)

    def volume(results: Sequence[dict[str, Any]]) -> float:
        return float(moocore.hypervolume(points(results), ref=corner, maximise=True))

    def runs(row: Sequence[Cell]) -> list[Cell]:
        return list({cell.model.name: cell.model for cell in row if isinstance(cell.model, Cell)}.values())

    count = len(weightings)
    rows = [
        [
            f"{METHODS[method][0]}, {len(runs(grid[0]))} run{'s' * (method == 'gdpo')}",
            study.over_seeds(grid, volume),
            study.over_seeds(
                [own + other for own, other in zip(grid, by_seed["gdpo"], strict=True)],
                lambda results: 100 * volume(results[:count]) / volume(results[count:]),
            ),
            study.over_seeds([runs(row) for row in grid], lambda results: sum(r["seconds"] for r in results)),
        ]
        for method, grid in by_seed.items()
    ]
    curves = {
        m: [[study.metric(grid, f"rewards/{name}") for grid in front] for name in names] for m, front in fronts.items()
    }

    def draw() -> Plot:
        figure, (axis,) = panels(1, width=7)
        for method, (across, up) in curves.items():
            (x, x_error), (y, y_error) = bars(across), bars(up)
            axis.errorbar(
                x, y, y_error, x_error, marker="s" if method == "gdpo" else "o", elinewidth=0.5, **style_of(method)
            )
        axis.set(xlabel=names[0], ylabel=names[1])
        figure.legend(loc="outside right upper", frameon=False)
        return figure

    caption = f"Hypervolume above ({corner[0]:.3f}, {corner[1]:.3f}), a tenth of the range below the lowest scores"
    table = Table(caption, ["Method", "Hypervolume", "% of GDPO's", "Training seconds"], rows)
    note = f"Not in the paper. One run decoded at {names[0]} weights {PARETO_SHARES}, against GDPO retrained at each."
    return Section("One run against five: the Pareto front", note, [table], ("pareto", draw))
