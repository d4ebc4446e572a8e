import math

import pytest
import torch
from hypothesis import given, strategies as st

from prism_core import branch_loss, clipped_loss, kl_divergence, kl_estimate, token_logprobs
from strategies import tensors


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [(1, 2, -2, -2), (1.5, 1, -1.2, 0), (0.5, 1, -0.5, -0.5), (0.5, -1, 0.8, 0), (2, -1, 2, 2), (1e9, -1, 3, 0)],
)
def test_clip_and_cap(ratio, advantage, loss, slope):
    logprobs = torch.tensor([[math.log(ratio)]], requires_grad=True)
    value = clipped_loss(logprobs, torch.zeros(1, 1), torch.tensor([advantage]))
    value.sum().backward()
    assert (value.item(), logprobs.grad.item()) == pytest.approx((loss, slope))


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"), [(1.25, 1, -1.25, -1.25), (1.5, 1, -1.28, 0), (0.75, -1, 0.8, 0)]
)
def test_epsilon_high_moves_only_the_upper_clip(ratio, advantage, loss, slope):
    logprobs = torch.tensor([[math.log(ratio)]], requires_grad=True)
    value = clipped_loss(logprobs, torch.zeros(1, 1), torch.tensor([advantage]), epsilon_high=0.28)
    value.sum().backward()
    assert (value.item(), logprobs.grad.item()) == pytest.approx((loss, slope))


def test_branch_ratio_is_over_the_mixture():
    logprobs, mixture = torch.tensor([[[0.55]], [[0.45]]]).log(), torch.tensor([[0.5]]).log()
    assert branch_loss(logprobs, mixture, torch.tensor([[1.0], [2.0]])).item() == pytest.approx(-1.1 - 2 * 0.9)


def test_a_branchs_ratio_has_no_cap():
    assert branch_loss(torch.tensor([[[math.log(50)]]]), torch.zeros(1, 1), -torch.ones(1, 1)).item() == pytest.approx(
        50
    )


@given(tensors((3, 2, 2), st.floats(-2000, 0)), tensors((2, 2), st.floats(-5, 5)))
def test_gradients_are_finite_however_far_apart(logprobs, advantages):
    logprobs = logprobs.float().requires_grad_()
    (branch_loss(logprobs[:2], logprobs[2], advantages) + kl_estimate(logprobs[0], logprobs[2])).sum().backward()
    assert logprobs.grad.isfinite().all() and not logprobs.grad[2].any()


def test_kl_estimate_is_unbiased():
    own, other = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.2, 0.2, 0.6])
    exact = sum(p * math.log(p / q) for p, q in zip(own.tolist(), other.tolist(), strict=True))
    assert kl_divergence(own.log() + 3, other.log()).item() == pytest.approx(exact, abs=1e-6)
    assert (own @ kl_estimate(own.log(), other.log())).item() == pytest.approx(exact, abs=1e-6)


def test_logprobs_at_a_temperature():
    logprob = token_logprobs(torch.tensor([0, math.log(9)]), torch.tensor(1), temperature=2)
    assert logprob.exp().item() == pytest.approx(0.75)
