import pytest
import torch
from hypothesis import given, strategies as st

from prism_core import compose_logits, mixture_alpha, sample_weights
from strategies import tensors

logits = st.floats(-3, 3)
weights = tensors((3,), st.floats(0.01, 1))


@given(tensors((5,), logits), tensors((4, 5), logits), weights, st.floats(0, 1), st.floats(0.5, 2))
def test_factorisation_is_the_exact_optimum(reference, advantages, w, gamma, beta):
    reference, alpha = reference.log_softmax(0), mixture_alpha(w, gamma)
    branches = (reference + advantages / beta).log_softmax(1)
    composed = compose_logits(branches[:3], branches[3], alpha, gamma).log_softmax(0)
    gain = alpha @ advantages[:3] - gamma * advantages[3]
    # Enumerating the outcomes gives the objective exactly, and its maximum is β·log Σ π_ref·exp(gain/β).
    objective = (composed.exp() * (gain - beta * (composed - reference))).sum()
    torch.testing.assert_close(objective, beta * (reference + gain / beta).logsumexp(0))
    torch.testing.assert_close(composed, (reference + gain / beta).log_softmax(0))


@given(tensors((4, 5), logits), tensors((4, 1), st.floats(-50, 50)), weights, st.permutations([0, 1, 2]))
def test_invariant_to_logit_shifts_and_branch_order(z, shifts, w, order):
    expected = compose_logits(z[:3], z[3], w, 0.05).softmax(0)
    z = z + shifts
    torch.testing.assert_close(compose_logits(z[order], z[3], w[order], 0.05).softmax(0), expected)


def test_one_branch_at_weight_one_is_that_branch():
    z = torch.randn(3, 2, 7)
    assert torch.equal(compose_logits(z[:2], z[2], [0, 1], 0), z[1])


def test_weights_per_row_and_compilation():
    z, alpha, gamma = torch.randn(3, 2, 4, 7), torch.rand(2, 2), torch.tensor([0.1, 0.4])
    composed = torch.compile(compose_logits, fullgraph=True, backend="aot_eager")(z[:2], z[2], alpha, gamma)
    for row in range(2):
        torch.testing.assert_close(composed[row], compose_logits(z[:2, row], z[2, row], alpha[:, row], gamma[row]))
    with pytest.raises(ValueError, match="must have shape"):
        compose_logits(z[:2], z[2], [1, 1, 1], 0)


def test_bfloat16_is_mixed_in_float32():
    z = (20 * torch.randn(4, 100)).bfloat16()
    exact = compose_logits(z[:3].double(), z[3].double(), [0.55, 0.25, 0.25], 0.05)
    assert (compose_logits(z[:3], z[3], [0.55, 0.25, 0.25], 0.05) - exact).abs().max() < 1e-4


def test_the_papers_weights_are_a_fixed_point():
    assert mixture_alpha(torch.tensor([0.55, 0.25, 0.25]), 0.05).tolist() == pytest.approx([0.55, 0.25, 0.25])


def test_sampled_weights_are_seeded_dirichlet_draws():
    before, drawn = torch.get_rng_state(), sample_weights(4000, 2, 0.5, seed=1)
    assert torch.equal(before, torch.get_rng_state()) and torch.equal(drawn, sample_weights(4000, 2, 0.5, seed=1))
    torch.testing.assert_close(drawn.sum(1), torch.ones(4000))
    assert drawn[:, 0].var().item() == pytest.approx(1 / 8, abs=0.005)
