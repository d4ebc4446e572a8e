import math

import pytest
import torch
from hypothesis import given, strategies as st

from prism_core import group_advantages, negative_advantages, positive_advantages
from strategies import reward_tensors, tensors

WEIGHTINGS = ("soft_conjunction", "max", "logavgexp", "mean")
scores = tensors((1, 2, 3), st.floats(-3, 3))


def test_one_reward():
    advantages = group_advantages(torch.tensor([[[1.0], [1], [1], [0]]]))
    expected = [0.1224, 0.1224, 0.1224, -0.3175]
    assert positive_advantages(advantages).flatten().tolist() == pytest.approx(expected, abs=5e-5)
    assert (-negative_advantages(advantages)).flatten().tolist() == pytest.approx(expected, abs=5e-5)


def test_two_opposed_rewards_are_not_standardised_again():
    advantages = group_advantages(torch.tensor([[[1.0, 0], [0, 1], [1, 0], [0, 1]]]))
    assert negative_advantages(advantages).flatten().tolist() == pytest.approx([0.0435] * 4, abs=5e-5)


@pytest.mark.parametrize(
    ("weighting", "expected"),
    [
        ("soft_conjunction", 0.5 - math.sqrt(0.5 * 0.75)),
        ("max", -math.log(3)),
        ("logavgexp", -math.log(2)),
        ("mean", -math.log(3) / 2),
    ],
)
def test_table_5s_weightings(weighting, expected):
    assert negative_advantages(torch.tensor([[[0, math.log(3)]]]), weighting).item() == pytest.approx(expected)


@given(scores, st.floats(0, 1))
def test_the_formulas_as_printed(advantages, offset):
    success = 1 / (1 + (-advantages).exp())
    torch.testing.assert_close(positive_advantages(advantages, offset), success - offset)
    torch.testing.assert_close(negative_advantages(advantages, offset=offset), offset - success.prod(-1) ** (1 / 3))


@given(scores, st.integers(0, 2), st.floats(0.01, 3))
def test_a_better_reward_never_raises_the_negative_advantage(advantages, reward, gain):
    better = advantages.clone()
    better[..., reward] += gain
    assert (positive_advantages(better) > positive_advantages(advantages))[..., reward].all()
    assert (negative_advantages(better) < negative_advantages(advantages)).all()
    for weighting in WEIGHTINGS:
        assert (negative_advantages(better, weighting) <= negative_advantages(advantages, weighting)).all()


@given(scores, st.integers(0, 2))
def test_one_failure_is_enough_whatever_the_others_do(advantages, reward):
    advantages[..., reward] = -15
    assert (negative_advantages(advantages) > 0.49).all()


@given(reward_tensors())
def test_bounds_and_order(rewards):
    advantages = group_advantages(rewards)
    positive, negative = positive_advantages(advantages), negative_advantages(advantages)
    assert positive.abs().max() < 0.5 and (negative >= -positive.mean(-1) - 1e-12).all()  # geometric ≤ arithmetic
    largest, smooth, mean = (negative_advantages(advantages, name) for name in WEIGHTINGS[1:])
    assert (largest <= smooth + 1e-12).all() and (smooth <= mean + 1e-12).all()


@pytest.mark.parametrize("weighting", WEIGHTINGS)
@given(scores)
def test_a_missing_reward_is_left_out(weighting, advantages):
    mask = torch.tensor([[[True, False, True], [False, False, False]]])
    first, second = negative_advantages(advantages, weighting, mask=mask)[0]
    torch.testing.assert_close(first, negative_advantages(advantages[..., ::2], weighting)[0, 0])
    assert second == 0


def test_many_rewards_do_not_underflow():
    assert negative_advantages(torch.full((1, 1, 200), -math.log(3))).item() == pytest.approx(0.25, abs=1e-5)


def test_unknown_weighting_is_named():
    with pytest.raises(ValueError, match="soft_conjunction"):
        negative_advantages(torch.zeros(1, 2, 2), "min")
