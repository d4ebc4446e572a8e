import math

import pytest
import torch
from hypothesis import given, strategies as st

import prism_core as core
from strategies import reward_tensors

NAN = math.nan
MODES = {
    "group": core.group_advantages,
    "sum": core.sum_advantages,
    "positive": lambda r: core.positive_advantages(core.group_advantages(r)),
    "product": core.product_advantages,
    "gdpo": core.gdpo_advantages,
    "gd2po": core.gd2po_advantages,
    "pooled": lambda r: core.pooled_advantages(r, None, core.group_variance(r).sum().expand(r.shape[2])),
    **{
        name: lambda r, name=name: core.negative_advantages(core.group_advantages(r), name, mask=~r.isnan())
        for name in ("soft_conjunction", "max", "mean", "logavgexp")
    },
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def group(*columns):
    return torch.tensor(columns, dtype=torch.float32).T[None]


def values(tensor):
    return pytest.approx(tensor.flatten().tolist(), abs=1e-3)


def test_literal_values():
    assert values(core.group_advantages(group([1, 0, 0, 1]))) == [0.8659, -0.8659, -0.8659, 0.8659]
    assert values(core.group_advantages(group([1, NAN, 0]))) == [0.707, 0, -0.707]
    assert values(core.sum_advantages(group([1, 0, 0], [0, 1, 0]), [1, 2])) == [0, 1, -1]
    assert values(core.product_advantages(group([1, 0.5, 1], [1, 1, 0]))) == [1, 0, -1]
    assert values(core.gdpo_advantages(group([100, 0, 0], [0, 1, 0]))) == [0.577, 0.577, -1.155]


def test_gd2po_drops_conflicts_and_weighs_a_group_by_what_is_left():
    # The z-scores are (1, −1), (0, 1), (−1, 0) and (−1, 0), (1, 1), (0, −1).
    rewards = torch.cat([group([1, 0.5, 0], [0, 2, 1]), group([0, 1, 0.5], [4, 8, 0])])
    # Kept: ⅔·(1, −1) and (−1, 2, −1), whose deviation is 1.312.
    assert values(core.gd2po_advantages(rewards)) == [0, 0.508, -0.508, -0.762, 1.524, -0.762]
    # At weights of 3 and 1 the first completion has |3 − 1| / (3 + 1) = 0.5.
    first = [core.gd2po_advantages(rewards, [3, 1], threshold=t)[0, 0].item() for t in (0.45, 0.55)]
    assert first == pytest.approx([0.707, 0], abs=1e-3)
    assert not core.gd2po_advantages(group([1, 0, 3], [-1, 0, -3])).any()
    assert core.gd2po_advantages(group([0.1, 0.2, 0.3], [0, 5, 1]))[0, 1] > 0  # 0.2 is the mean, up to rounding


@given(reward_tensors(missing=True))
def test_gd2po_without_its_filter_is_gdpo(rewards):
    torch.testing.assert_close(core.gd2po_advantages(rewards, threshold=0), core.gdpo_advantages(rewards))


def test_a_pooled_scale_keeps_the_optimum_between_opposed_rewards():
    def pull(x, advantage):  # towards larger x, among completions near x
        near = x + torch.tensor([-0.01, 0.01])
        return advantage(torch.stack([near, 1 - near**2], -1)[None], [0.55, 0.45])[0, 1].sign().item()

    def per_group(rewards, weights):
        return core.group_advantages(rewards) @ torch.tensor(weights)

    assert [pull(x, per_group) for x in (0.2, 0.9)] == [1, 1]
    assert [pull(x, lambda r, w: core.pooled_advantages(r, w, torch.ones(2))) for x in (0.2, 0.9)] == [1, -1]


@given(reward_tensors(missing=True), st.floats(1e-3, 1e3))
def test_pooled_advantages_ignore_a_rewards_scale(rewards, scale):
    changed = torch.cat([rewards[..., :1] * scale, rewards[..., 1:]], -1)
    first, second = (core.pooled_advantages(r, None, core.group_variance(r)) for r in (rewards, changed))
    torch.testing.assert_close(first, second)


def test_group_variance_skips_missing_scores():
    rewards = torch.cat([group([0, 2, NAN], [NAN] * 3), group([5, NAN, NAN], [1, 1, 1])])
    assert core.group_variance(rewards).tolist() == [2, 0]


def test_a_missing_term_is_its_groups_mean():
    missing, filled = group([1, NAN, 0], [0.2, 0.9, 0.4]), group([1, 0.5, 0], [0.2, 0.9, 0.4])
    for mode in (core.sum_advantages, core.product_advantages):
        torch.testing.assert_close(mode(missing), mode(filled))


@every_mode
@given(st.floats(0, 1, width=32), st.integers(1, 33), st.integers(1, 4))
def test_constant_groups_give_exact_zeros(mode, constant, size, rewards):
    assert not mode(torch.full((2, size, rewards), constant)).any()


def test_a_constant_reward_leaves_the_others_alone():
    other = [0.0, 1, 2, 3, 4, 5, 6, 9]
    both = core.group_advantages(group([0.35] * 8, other))
    assert not both[..., 0].any()
    torch.testing.assert_close(both[..., 1:], core.group_advantages(group(other)))


@given(reward_tensors(), st.floats(0.5, 1000), st.floats(-100, 100))
def test_invariant_to_a_rewards_scale_and_shift(rewards, scale, shift):
    changed = rewards.clone()
    changed[..., 0] = changed[..., 0] * scale + shift
    torch.testing.assert_close(core.group_advantages(changed), core.group_advantages(rewards), atol=0.01, rtol=0)


@every_mode
@given(reward_tensors(missing=True), st.randoms())
def test_permutations(mode, rewards, random):
    completions, names = (random.sample(range(size), size) for size in rewards.shape[1:])
    expected = mode(rewards)[:, completions]
    expected = expected[..., names] if expected.ndim == 3 else expected
    torch.testing.assert_close(mode(rewards[:, completions][..., names]), expected)


@every_mode
@given(reward_tensors(missing=True))
def test_missing_rewards_give_finite_values_and_gradients(mode, rewards):
    rewards[0, 0] = NAN
    advantages = mode(rewards.requires_grad_())
    (advantages * torch.arange(advantages.numel()).view_as(advantages)).sum().backward()
    assert advantages.isfinite().all() and rewards.grad.isfinite().all()
    assert not advantages[0, 0].any()


@every_mode
@pytest.mark.parametrize("scores", [[1, NAN, NAN], [NAN, NAN, NAN]])
def test_one_score_or_none_teaches_nothing(mode, scores):
    assert not mode(group(scores)).any()


@every_mode
def test_compiles_and_takes_any_dtype(mode):
    torch._dynamo.reset()
    rewards = group([1, 0, 0, 1], [1, 1, 0, 1])
    torch.testing.assert_close(torch.compile(mode, fullgraph=True, backend="aot_eager")(rewards), mode(rewards))
    for dtype in (torch.bfloat16, torch.int64, torch.bool):
        torch.testing.assert_close(mode(rewards.to(dtype)), mode(rewards))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="rewards must have shape"):
        core.group_advantages(torch.zeros(2, 3))
    with pytest.raises(ValueError, match="weights must have shape"):
        core.sum_advantages(torch.zeros(1, 3, 2), [1, 2, 3])
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        core.product_advantages(group([-3, 1]))
