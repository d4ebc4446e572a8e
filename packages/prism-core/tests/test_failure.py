import math

import pytest
import torch
from hypothesis import given, strategies as st

from prism_core import failure_scores, group_advantages, negative_advantages
from strategies import tensors


@pytest.mark.parametrize(
    ("weighting", "expected"),
    [
        ("soft_conjunction", 1 - 0.5 * 0.75),
        ("max", 0.5),
        ("mean", 0.375),
        ("logavgexp", math.log((math.exp(2.5) + math.exp(1.25)) / 2) / 5),
    ],
)
def test_literal_values(weighting, expected):
    assert failure_scores(torch.tensor([[[0, math.log(3)]]]), weighting).item() == pytest.approx(expected)


@given(tensors((1, 2, 4), st.floats(-3, 3)), st.integers(0, 3))
def test_one_bad_reward_raises_the_failure_score(advantages, reward):
    worse = advantages.clone()
    worse[0, 0, reward] = -6
    for weighting in ("soft_conjunction", "max", "mean", "logavgexp"):
        assert failure_scores(worse, weighting)[0, 0] > failure_scores(advantages, weighting)[0, 0]
    assert failure_scores(worse)[0, 0] > 0.99


def test_a_missing_reward_is_neither_success_nor_failure():
    rewards = torch.tensor([[[1, 5], [math.nan, 5], [0, 5], [0, 5]]])
    advantages = negative_advantages(group_advantages(rewards), mask=~rewards.isnan())[0]
    assert advantages[0] < -1 and advantages[1].abs() < 1e-6 and advantages[2] > 0.5


def test_unknown_weighting_is_named():
    with pytest.raises(ValueError, match="soft_conjunction"):
        negative_advantages(torch.zeros(1, 2, 2), "min")
