"""A picture of what a search found."""

from itertools import combinations

import moocore
from matplotlib.figure import Figure

from prism_train.display.plots import COLOURS, panels
from prism_train.jobs.tuning.goal import Goal
from prism_train.jobs.tuning.search import Outcome


def draw_front(goal: Goal, outcome: Outcome) -> Figure:
    pairs = list(combinations(range(len(goal.names)), 2)) or [(0, 0)]
    figure, axes = panels(len(pairs), width=5.2)
    confirmed = list(outcome.confirmed.values())
    for axis, (across, up) in zip(axes, pairs, strict=True):
        points = outcome.estimated[:, [across, up]]
        front = points[moocore.is_nondominated(points, maximise=True)]
        axis.scatter(points[:, 0], points[:, 1], s=8, color="#bbbbbb", label="weightings, as estimated")
        axis.plot(*front[front[:, 0].argsort()].T, marker="o", markersize=3, label="Pareto front")
        x, y = confirmed[across], confirmed[up]
        axis.errorbar(
            x.mean,
            y.mean,
            y.half_width,
            x.half_width,
            "*",
            color=COLOURS[5],
            markersize=12,
            label="choice, on fresh prompts",
        )
        for need in goal.requirements:
            if need.index in (across, up):
                (axis.axvline if need.index == across else axis.axhline)(need.bound, color="black", linestyle=":")
        axis.set(xlabel=goal.names[across], ylabel=goal.names[up])
    axes[0].legend(frameon=False, fontsize="small")
    return figure
