"""Hypothesis strategies for tensors."""

import math

import torch
from hypothesis import strategies as st


def tensors(shape, elements):
    lists = st.lists(elements, min_size=math.prod(shape), max_size=math.prod(shape))
    return lists.map(lambda items: torch.tensor(items, dtype=torch.float64).view(shape))


def reward_tensors(missing=False):
    """[B,G,N] in [0, 1], on a grid coarse enough that the 1e-4 in the denominator hardly counts."""
    shapes = st.tuples(st.integers(1, 3), st.integers(2, 6), st.integers(1, 4))
    return shapes.flatmap(lambda shape: tensors(shape, st.sampled_from([0, 0.25, 0.5, 1] + [math.nan] * missing)))
