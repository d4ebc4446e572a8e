"""Not in the paper: the points that each row reaches as its weights move."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Plot

from prism_bench.harness.measured import metric
from prism_bench.harness.steering import Steering
from prism_bench.harness.study import Study
from prism_bench.harness.weightings import in_words
from prism_bench.report.document import Section
from prism_bench.report.drawing import style_of
from prism_bench.report.findings import Findings, sentence
from prism_bench.report.scores import metric_names
from prism_train.internal import panels


def _points(steering: Steering) -> Findings:
    store, middle = steering.study.store, steering.index_of(steering.names)
    steered = [entry for entry in steering.entries.values() if entry.method.steering != "fixed"]
    names = metric_names(steering.study, [entry.points for entry in steering.entries.values()])
    rows = [
        [f"{entry.method.title} at {in_words(weights)}", *(metric(store, entry.at(index), name) for name in names)]
        for entry in steered
        for index, weights in enumerate(steering.weightings)
    ]
    gains = {
        f"{entry.method.title}'s {name}": metric(store, entry.at(steering.index_of([name])), f"rewards/{name}")
        - metric(store, entry.at(middle), f"rewards/{name}")
        for entry in steered
        for name in steering.names
    }
    caption = f"{steering.task}: each row at {' : '.join(steering.names)}"
    if entry := steering.entries.get("prism-calibrated"):
        found = [store.result(paid[-1]) for paid in entry.paid.values()]
        caption += (
            f". The calibrated strengths are {', '.join(format(own['strength'], 'g') if own else '?' for own in found)}"
        )
    said = sentence("A reward with all the weight", "its value at equal weights", gains)
    return Findings(caption, ["Row", *names], rows, said)


def _draw_pair(axis: Axes, steering: Steering, pair: Sequence[str], *, labelled: bool) -> None:
    """The weightings that only those two rewards share, as a line. A fixed policy is a point."""
    shared = [index for index, own in enumerate(steering.weightings) if sum(own[name] for name in pair) == 1]
    shared.sort(key=lambda index: steering.weightings[index][pair[0]])
    for key, entry in steering.entries.items():
        indices = shared[:1] if entry.method.steering == "fixed" else shared
        x, y = ([metric(steering.study.store, entry.at(i), f"rewards/{name}").mean for i in indices] for name in pair)
        style: dict[str, Any] = style_of(key) | ({} if labelled else {"label": None})
        axis.plot(x, y, **style, markersize=4 if len(indices) > 1 else 7, linewidth=1.2 * (len(indices) > 1))
    axis.set(title=steering.task, xlabel=pair[0], ylabel=pair[1])


def pareto(study: Study) -> Section:
    tasks = [Steering(study, task) for task in study.profile.steered_tasks]
    pairs = [(own, pair) for own in tasks for pair in combinations(own.names, 2)]

    def draw() -> Plot:
        figure, axes = panels(len(pairs), columns=2 if len(pairs) == 4 else 3)
        for axis, (own, pair) in zip(axes, pairs, strict=True):
            _draw_pair(axis, own, pair, labelled=axis is axes[0])
        figure.legend(loc="outside lower center", ncols=min(4, 2 * len(pairs)), frameon=False)
        return figure

    note = (
        "Not in the paper. Means over the seeds. A line follows the weights from one of its two rewards to the other."
    )
    return Section("The fronts", note, [_points(own) for own in tasks], ("pareto", draw) if pairs else None)
