"""Figures 3 to 5 and the Pareto front, each with the table of its numbers."""

import math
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
from prism_infer import PrismError
from prism_train.internal import COLOURS, Table, panels

PARETO_SHARES = (0.1, 0.3, 0.5, 0.7, 0.9)
DOMINANT, OTHERS = 0.55, 0.25


def _trained(study: Study) -> list[str]:
    return [method for method in study.profile.methods if method != "base"]


def _steerable(study: Study) -> list[str]:
    return [method for method in _trained(study) if METHODS[method][1]["method"] == "prism"]


def _at_weights(study: Study, variant: Variant, sets: list[str], weights: dict[str, float]) -> list[list[Cell]]:
    """PRISM is decoded at the weights, and GDPO retrained at them."""
    if variant.method != "gdpo":
        return study.tests(variant, sets, weights)
    equal = len(set(weights.values())) == 1  # the main table's run
    return study.tests(replace(variant, settings={} if equal else {"reward_weights": weights}), sets)


def _style(method: str) -> dict[str, Any]:
    return {"label": METHODS[method][0], "color": COLOURS[(list(METHODS).index(method) - 1) % len(COLOURS)]}


def _bars(values: Sequence[Measured]) -> tuple[list[float], list[float]]:
    """Means and interval half-widths; what is missing is not drawn."""
    return (
        [math.nan if isinstance(m.value, str) else m.value.mean for m in values],
        [0 if isinstance(m.value, str) else m.value.half_width or 0 for m in values],
    )


def alignment_tax(study: Study) -> Section:
    recipe = study.last_recipe("tools")
    names = list(study.recipe("tools", recipe).rewards)
    counts = range(1, len(names) + 1)
    lines = {
        method: [
            study.metric(study.tests(Variant("tools", recipe, method, rewards=names[:n])), "Acc/B") for n in counts
        ]
        for method in _trained(study)
    }

    def draw() -> Plot:
        figure, (axis,) = panels(1, width=7)
        for index, (method, values) in enumerate(lines.items()):
            axis.errorbar(
                np.array(counts) + 0.03 * (index - len(lines) / 2), *_bars(values), marker="o", **_style(method)
            )
        axis.set(xticks=counts, xlabel="training rewards", ylabel="Acc/B (%)")
        figure.legend(loc="outside right upper", frameon=False)
        return figure

    header = ["Method", *(" + ".join(names[:n]) for n in counts)]
    table = Table("Acc/B by training rewards", header, [[METHODS[m][0], *values] for m, values in lines.items()])
    note = "The paper finds PRISM's correctness nearly unchanged as rewards are added, while the baselines' falls."
    return Section("Figure 3: the alignment tax", note, [table], ("figure3", draw))


def training_curves(study: Study) -> Section:
    recipe = study.last_recipe("tools")
    names, runs = list(study.recipe("tools", recipe).rewards), {}
    for method in _trained(study):
        variant = Variant("tools", recipe, method)
        runs[method] = [cell for seed in study.seeds(variant) if isinstance(cell := study.model(variant, seed), Cell)]
        study.cells += runs[method]

    def draw() -> Plot:
        figure, axes = panels(len(names))
        for method, cells in runs.items():
            results = [result for cell in cells if (result := study.store.result(cell))]
            for axis, name in zip(axes, names, strict=True) if results else ():
                curves = np.array([result["curves"][name] for result in results], dtype=float)
                window = max(1, curves.shape[1] // 15)
                smooth = np.lib.stride_tricks.sliding_window_view(curves, window, axis=1).mean(-1)
                steps, style = np.arange(window, curves.shape[1] + 1), _style(method)
                axis.plot(
                    steps, smooth.mean(0), color=style["color"], label=style["label"] if axis is axes[0] else None
                )
                axis.fill_between(steps, smooth.min(0), smooth.max(0), color=style["color"], alpha=0.12, linewidth=0)
                axis.set(title=name, xlabel="step")
        figure.legend(loc="outside lower center", ncols=6, frameon=False)
        return figure

    note = (
        "Moving means of the training rewards on tool use; bands span the seeds. Methods with sampled weights are "
        "scored at those weights here. The paper finds PRISM faster and higher on all three."
    )
    return Section("Figure 4: training curves", note, [], ("figure4", draw))


def _title(method: str) -> str:
    return METHODS[method][0] + ", retrained" * (method == "gdpo")


def steering(study: Study) -> Section:
    gains: dict[str, dict[str, dict[str, Measured]]] = {}
    rows = []
    for task in study.profile.steered_tasks:
        recipe = study.last_recipe(task)
        names, first_set = list(study.recipe(task, recipe).rewards), [*study.task(task).tests][:1]
        for method in ("gdpo", *_steerable(study)):
            equal = study.tests(Variant(task, recipe, method), first_set)
            for name in names:
                weights = {other: DOMINANT if other == name else OTHERS for other in names}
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
                means, errors = _bars(list(values.values()))
                style: dict[str, Any] = _style(method) | {"label": _title(method) if axis is axes[0] else None}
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
        f"One reward at weight {DOMINANT} against {OTHERS} for each other. The paper finds that this always raises it. "
        "GDPO is retrained at those weights, which shows how much room the reward has."
    )
    return Section("Figure 5: steering without retraining", note, [table], ("figure5", draw))


def pareto(study: Study) -> Section:
    task = study.profile.pareto_task
    recipe = study.last_recipe(task)
    names, sets = list(study.recipe(task, recipe).rewards), [*study.task(task).tests][:1]
    if len(names) != 2:
        raise PrismError(f"pareto_task must have two rewards, and {task!r} has {len(names)}")
    weightings = [{names[0]: share, names[1]: round(1 - share, 6)} for share in PARETO_SHARES]
    fronts = {
        method: [_at_weights(study, Variant(task, recipe, method), sets, weights) for weights in weightings]
        for method in ("gdpo", *_steerable(study))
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
            (x, x_error), (y, y_error) = _bars(across), _bars(up)
            axis.errorbar(
                x, y, y_error, x_error, marker="s" if method == "gdpo" else "o", elinewidth=0.5, **_style(method)
            )
        axis.set(xlabel=names[0], ylabel=names[1])
        figure.legend(loc="outside right upper", frameon=False)
        return figure

    caption = f"Hypervolume above ({corner[0]:.3f}, {corner[1]:.3f}), a tenth of the range below the lowest scores"
    table = Table(caption, ["Method", "Hypervolume", "% of GDPO's", "Training seconds"], rows)
    note = f"Not in the paper. One run decoded at {names[0]} weights {PARETO_SHARES}, against GDPO retrained at each."
    return Section("One run against five: the Pareto front", note, [table], ("pareto", draw))
