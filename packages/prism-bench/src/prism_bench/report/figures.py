"""The paper's Figures 3 to 5, each with the table of its numbers."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure as Plot

from prism_bench.harness.measured import Measured, metric
from prism_bench.harness.methods import BASE, METHODS
from prism_bench.harness.study import Study
from prism_bench.harness.tasks import Variant
from prism_bench.report.document import Section
from prism_bench.report.drawing import bars, colour_of
from prism_bench.report.findings import Findings, sentence
from prism_train.internal import panels

DOMINANT, OTHERS = 0.55, 0.25  # the weights of Figure 5


def trained_methods(study: Study) -> list[str]:
    return [key for key in study.methods("tools") if METHODS[key].is_own_run and key != BASE]


def steerable_methods(study: Study) -> list[str]:
    return [key for key in trained_methods(study) if METHODS[key].steering == "decoded"]


def _shares(values: Sequence[Measured], wholes: Sequence[float]) -> tuple[list[float], list[float]]:
    """Means and half-widths over `wholes`. A share of nothing, or of less, is not drawn."""
    divisors = np.where(np.array(wholes) > 0, wholes, np.nan)
    means, errors = bars(values)
    return (means / divisors).tolist(), (errors / divisors).tolist()


def _share_cells(shares: Sequence[float]) -> list[str]:
    return ["" if math.isnan(share) else f"{share:.3f}" for share in shares]


def alignment_tax(study: Study) -> Section:
    recipe = study.last_recipe("tools")
    names = list(study.recipe("tools", recipe).rewards)
    metrics, counts = [study.task("tools").metric_of(name) for name in names], range(1, len(names) + 1)
    seeds = study.ablation_seeds("tools")

    def scores(method: str, count: int) -> list[Measured]:
        grid = study.tests(Variant("tools", recipe, method, rewards=names[:count]), seeds=seeds)
        return [metric(study.store, grid, name) for name in metrics]

    fewest = {method: 2 if method == "blend" else 1 for method in trained_methods(study)}  # it needs a trade-off
    measured = {(method, n): scores(method, n) for n in counts for method, least in fewest.items() if n >= least}
    wholes = bars(scores("prism", len(names)))[0]
    shares = {key: _shares(values, wholes) for key, values in measured.items()}

    def draw() -> Plot:
        figure, axes = panels(len(counts))
        methods = trained_methods(study)
        for axis, count in zip(axes, counts, strict=True):
            for index, method in enumerate(methods):
                if (method, count) not in shares:
                    continue
                (means, errors), style = shares[method, count], colour_of(method)
                if axis is not axes[-1]:
                    del style["label"]
                places = np.arange(len(names)) + 0.8 / len(methods) * (index - (len(methods) - 1) / 2)
                axis.bar(places, means, 0.8 / len(methods), yerr=errors, error_kw={"linewidth": 0.6}, **style)
            axis.axhline(1, color="black", linewidth=0.6, linestyle=":")
            axis.set_xticks(range(len(names)), metrics)
            axis.set(title=f"trained on {' + '.join(names[:count])}")
            if axis is not axes[0]:
                axis.sharey(axes[0])
        axes[0].set(ylabel=f"share of PRISM's with {len(names)} rewards")
        axes[0].autoscale(axis="y")
        figure.legend(loc="outside lower center", ncols=6, frameon=False)
        return figure

    rows = [
        [f"{METHODS[method].title}, {' + '.join(names[:count])}", *values, *_share_cells(shares[method, count][0])]
        for (method, count), values in measured.items()
    ]
    taxes = {
        METHODS[key].title: measured[key, len(names)][0] - measured[key, least][0]
        for key, least in fewest.items()
        if least <= len(names)
    }
    table = Findings(
        f"Means of the test sets. Seeds: {', '.join(map(str, seeds))}",
        ["Trained on", *metrics, *(f"{name} share" for name in metrics)],
        rows,
        sentence(f"{metrics[0]} with all rewards", "that with the fewest", taxes),
    )
    note = (
        "Each score is divided by that of PRISM trained on all rewards. The paper finds PRISM's correctness nearly "
        "unchanged as rewards are added, while GDPO's and GRPO-Product's fall."
    )
    return Section("Figure 3: the alignment tax", note, [table], ("figure3", draw))


def training_curves(study: Study) -> Section:
    recipe = study.last_recipe("tools")
    names, runs = list(study.recipe("tools", recipe).rewards), {}
    for method in trained_methods(study):
        variant = Variant("tools", recipe, method)
        runs[method] = [study.run(variant, seed) for seed in study.ablation_seeds("tools")]
        study.cells += runs[method]

    def draw() -> Plot:
        figure, axes = panels(len(names))
        for method, cells in runs.items():
            results = [result for cell in cells if (result := study.store.result(cell))]
            for axis, name in zip(axes, names, strict=True) if results else ():
                curves = np.array([result["curves"][name] for result in results], dtype=float)
                window = max(1, curves.shape[1] // 15)
                smooth = np.lib.stride_tricks.sliding_window_view(curves, window, axis=1).mean(-1)
                steps, style = np.arange(window, curves.shape[1] + 1), colour_of(method)
                axis.plot(
                    steps, smooth.mean(0), color=style["color"], label=style["label"] if axis is axes[0] else None
                )
                axis.fill_between(steps, smooth.min(0), smooth.max(0), color=style["color"], alpha=0.12, linewidth=0)
                axis.set(title=name, xlabel="step")
        figure.legend(loc="outside lower center", ncols=6, frameon=False)
        return figure

    note = (
        "Moving means of the training rewards on tool use; bands span the seeds. Blend and frontier are "
        "scored at the weights that they drew. The paper finds PRISM faster and higher on all three."
    )
    return Section("Figure 4: training curves", note, [], ("figure4", draw))


def controllability(study: Study) -> Section:
    task, recipe = study.task("tools"), study.last_recipe("tools")
    names, test = list(study.recipe("tools", recipe).rewards), next(iter(task.tests))
    metrics, measured, shares = [task.metric_of(name) for name in names], {}, {}
    gains: dict[str, Measured] = {}
    seeds = study.ablation_seeds("tools")

    def scores(method: str, favoured: str | None) -> list[Measured]:
        weights = {name: DOMINANT if name == favoured else OTHERS for name in names} if favoured else None
        grid = study.tests(Variant("tools", recipe, method), [test], weights, seeds)
        return [metric(study.store, grid, name) for name in metrics]

    for method in steerable_methods(study):
        own, usual = {name: scores(method, name) for name in names}, scores(method, None)
        gains |= {f"{METHODS[method].title}'s {metrics[i]}": own[name][i] - usual[i] for i, name in enumerate(names)}
        best = np.max([bars(values)[0] for values in own.values()], axis=0).tolist()
        for name, values in own.items():
            measured[method, name], shares[method, name] = values, _shares(values, best)[0]

    def draw() -> Plot:
        methods = steerable_methods(study)
        figure, axes = panels(max(1, len(methods)), width=6)
        for axis, method in zip(axes, methods, strict=False):
            for name in names:
                label = f"{DOMINANT} on {name}" if axis is axes[0] else None
                axis.plot(metrics, shares[method, name], marker="o", label=label)
            axis.set(title=METHODS[method].title, ylabel="share of the best weighting's")
        figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
        return figure

    rows = [
        [f"{METHODS[method].title}, {DOMINANT} on {name}", *values, *_share_cells(shares[method, name])]
        for (method, name), values in measured.items()
    ]
    table = Findings(
        f"{test}. Seeds: {', '.join(map(str, seeds))}",
        ["Weighting", *metrics, *(f"{name} share" for name in metrics)],
        rows,
        sentence("A metric under its own weight", "its value at equal weights", gains),
    )
    note = (
        f"One reward at weight {DOMINANT} against {OTHERS} for each other, with each metric divided by its best. The "
        "paper finds each metric best under its own weight, by less than 1.5%. Read the intervals before the picture."
    )
    return Section("Figure 5: steering without retraining", note, [table], ("figure5", draw))
