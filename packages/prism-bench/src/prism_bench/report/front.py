"""Two measures of points in reward space, in which more is better. Points are [points,N]."""

import moocore
import numpy as np
from scipy.optimize import linprog


def hypervolume(points: np.ndarray, corner: np.ndarray) -> float:
    """Of what lies above `corner` and below some point."""
    return float(moocore.hypervolume(points, ref=corner, maximise=True))


def depth(point: np.ndarray, known: np.ndarray) -> float:
    """How far `point` lies inside the front: the most that some mix of the `known` points gains on every reward.

    A mix, since choosing among policies at random reaches whatever lies between them. It is 0 for a point that is the
    best at any weighting, so it favours no compromise over another.
    """
    count, rewards = known.shape
    solution = linprog(  # over each point's share of the mix, and the gain
        [0] * count + [-1],
        A_ub=np.column_stack([-known.T, np.ones(rewards)]),
        b_ub=-point,
        A_eq=[[1] * count + [0]],
        b_eq=[1],
        bounds=[(0, None)] * count + [(None, None)],
    )
    return max(0.0, round(-float(solution.fun), 9))
