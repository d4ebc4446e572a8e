import json
import math

import numpy as np
import pytest
import torch

from prism_core import group_advantages
from prism_infer import Policy, PrismError
from prism_rewards import bounded
from prism_train import Algorithm, BranchedAlgorithm, TrainConfig
from prism_train.algorithms.frontier import Frontier
from prism_train.algorithms.loading import load_algorithm
from runs import saved_tensors, train, trainer

# Two groups of three. The second reward's scale differs between them, which tells the algorithms apart.
REWARDS = torch.tensor([[[1, 0], [0.5, 2], [0, 1]], [[0, 4], [1, 8], [0.5, 0]]], dtype=torch.float64)
SCORERS = {"a": bounded((0, 1))(lambda **_: []), "b": bounded((0, 8))(lambda **_: [])}
WEIGHTED = {"reward_weights": {"a": 3, "b": 1}}

# These follow from the z-scores (1, −1), (0, 1), (−1, 0) and (−1, 0), (1, 1), (0, −1).
LITERAL_VALUES = {
    # z(3, 3.5, 1) and z(4, 11, 1.5)
    "grpo-sum": ({"method": "grpo-sum", **WEIGHTED}, [[0.378, 0.756, -1.134], [-0.305, 1.117, -0.812]]),
    # z(0, 1/8, 0) and z(0, 1, 0)
    "grpo-product": ({"method": "grpo-product"}, [[-0.577, 1.153, -0.577], [-0.577, 1.155, -0.577]]),
    # (2, 1, −3) and (−3, 4, −1), over their joint deviation √8
    "gdpo": ({"method": "gdpo", **WEIGHTED}, [[0.707, 0.354, -1.061], [-1.061, 1.414, -0.354]]),
    # the first completion is dropped: z(⅔·1, ⅔·−3, −3, 4, −1) over the other five
    "gd2po": ({"method": "gd2po", **WEIGHTED}, [[0, 0.340, -0.632], [-0.997, 1.556, -0.267]]),
    "gd2po, SNR": (
        {"method": "gd2po", "gd2po_threshold": 0.4, **WEIGHTED},
        [[0.707, 0.354, -1.061], [-1.061, 1.414, -0.354]],
    ),
    # z(3·a/0.5 + b/√8.5) in each group
    "frontier": ({"update": "frontier", **WEIGHTED}, [[0.934, 0.121, -1.055], [-0.775, 1.129, -0.354]]),
    # σ(1) − ½ = 0.231 for each reward, then ½ − √(σ·σ)
    "branch": (
        {},
        [
            [[0.231, -0.231, 0.057], [0, 0.231, -0.105], [-0.231, 0, 0.133]],
            [[-0.231, 0, 0.133], [0.231, 0.231, -0.231], [0, -0.231, 0.133]],
        ],
    ),
    "max weighting": (
        {"negative_weighting": "max"},
        [[[0.231, -0.231, -1], [0, 0.231, -1], [-0.231, 0, 0]], [[-0.231, 0, 0], [0.231, 0.231, -1], [0, -0.231, 0]]],
    ),
    "no negative": (
        {"negative_branch": False},
        [[[0.231, -0.231], [0, 0.231], [-0.231, 0]], [[-0.231, 0], [0.231, 0.231], [0, -0.231]]],
    ),
    # σ(GDPO's advantage) − ½
    "shared positive": (
        {"shared_positive": True, "negative_branch": False, **WEIGHTED},
        [[[0.170], [0.087], [-0.243]], [[-0.243], [0.304], [-0.087]]],
    ),
    # the first group is dealt to a and the second to b, and each counts K = 3 times
    "individual rollouts": (
        {"individual_rollouts": True},
        [[[0.693, 0, 0], [0, 0, 0], [-0.693, 0, 0]], [[0, 0, 0], [0, 0.693, 0], [0, -0.693, 0]]],
    ),
}


def set_up(**settings):
    config = TrainConfig(output_dir="x", **{"prompts_per_step": 2, "weight_concentration": None} | settings)
    algorithm = load_algorithm(config)
    algorithm.setup(config, SCORERS)
    return algorithm


@pytest.mark.parametrize(("settings", "expected"), LITERAL_VALUES.values(), ids=LITERAL_VALUES)
def test_literal_values(settings, expected):
    algorithm = set_up(**settings)
    advantages = algorithm.advantages(REWARDS, algorithm.weights(1))
    torch.testing.assert_close(advantages, torch.tensor(expected, dtype=torch.float64), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("settings", "branches", "expected"),
    [
        ({"method": "gdpo"}, ["shared"], [1]),
        ({"update": "branch"}, ["a", "b", "negative"], [0.9, 0.3, -0.2]),
        ({"update": "frontier", "negative_branch": False}, ["a", "b"], [0.75, 0.25]),
        ({"shared_positive": True}, ["shared", "negative"], [1.2, -0.2]),
    ],
)
def test_the_mixture_that_samples(settings, branches, expected):
    algorithm = set_up(gamma=0.2, **WEIGHTED, **settings)
    assert [branch.name for branch in algorithm.branches] == branches
    assert algorithm.coefficients(algorithm.weights(1)).tolist() == [pytest.approx(expected)] * 2


def test_individual_rollouts_deal_prompts_to_the_branches_in_turn():
    algorithm = set_up(individual_rollouts=True, prompts_per_step=4)
    assert torch.equal(algorithm.coefficients(algorithm.weights(2)), torch.eye(3)[[1, 2, 0, 1]])


@pytest.mark.parametrize(("share", "expected"), [(0, 0), (0.5, 6), (0.25, 3), (1, 12)])
def test_a_share_of_prompts_gets_the_default_weights(share, expected):
    algorithm = set_up(
        update="frontier", prompts_per_step=3, default_weight_share=share, weight_concentration=0.5, **WEIGHTED
    )
    weights = torch.cat([algorithm.weights(step) for step in range(1, 5)])
    assert (weights == torch.tensor([0.75, 0.25])).all(1).sum() == expected


def test_frontier_scales_by_the_variance_of_the_whole_run():
    first, resumed = set_up(update="frontier"), set_up(update="frontier")
    first.advantages(REWARDS * torch.tensor([7, 1]), first.weights(1))
    resumed.load_state_dict(first.state_dict())
    # a's mean variance is now (49 + 1)/2 × 0.25, so this is z(a/2.5 + b/√8.5)
    expected = [-0.479, 1.149, -0.670]
    assert resumed.advantages(REWARDS, resumed.weights(2))[0].tolist() == pytest.approx(expected, abs=2e-3)


class RunningBaseline(Algorithm):
    def __init__(self, decay=0.5):
        self.decay, self.baseline = decay, 0.0

    def advantages(self, rewards, weights):
        total = (rewards * weights[:, None]).sum(-1)
        self.baseline = self.decay * self.baseline + (1 - self.decay) * total.mean().item()
        return total - self.baseline

    def state_dict(self):
        return {"baseline": self.baseline}


class OwnRewardOnly(BranchedAlgorithm):
    def advantages(self, rewards, weights):
        return torch.nn.functional.pad(group_advantages(rewards), (0, 1))


def test_an_own_algorithm_resumes_with_its_state_and_its_parameters(base_model, tmp_path):
    straight = train(base_model, tmp_path / "straight", algorithm=RunningBaseline())
    train(base_model, tmp_path / "parts", algorithm=RunningBaseline(), max_steps=2)
    for options, message in [({"algorithm": RunningBaseline(0.9)}, "decay was 0.5 and is now 0.9"), ({}, "method was")]:
        with pytest.raises(PrismError, match=message):
            train(base_model, tmp_path / "parts", **options)
    assert train(base_model, tmp_path / "parts", algorithm=RunningBaseline()) == straight
    assert saved_tensors(tmp_path / "parts") == saved_tensors(tmp_path / "straight")
    assert straight != train(base_model, tmp_path / "sum", method="grpo-sum")


def test_a_recipe_can_name_an_own_algorithm_with_branches(base_model, tmp_path):
    train(base_model, tmp_path, method=f"{__file__}:OwnRewardOnly")
    assert json.loads((tmp_path / "run.json").read_text())["config"]["method"].endswith(":OwnRewardOnly")
    moved = Policy.from_pretrained(tmp_path).offsets.flatten(1).any(1)
    assert moved.tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gpdo"}, "unknown method 'gpdo'; choose from prism, blend"),
        ({"method": "runs:low"}, "subclass of prism_train.Algorithm"),
        ({"method": "nowhere.py:Rule"}, "cannot use method 'nowhere.py:Rule'"),
        ({"algorithm": RunningBaseline}, "an instance"),
        ({"algorithm": RunningBaseline(), "method": "gdpo"}, "either"),
        ({"algorithm": RunningBaseline(), "shared_positive": True}, "ablations belong"),
    ],
)
def test_an_unknown_method_is_an_error(base_model, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        trainer(base_model, tmp_path, **options)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"advantages": lambda _, rewards, weights: rewards}, r"shape \[2, 4\] or \[2, 4, 1\], got \[2, 4, 2\]"),
        ({"advantages": lambda _, rewards, weights: None}, "got NoneType"),
        ({"advantages": lambda _, rewards, weights: rewards.sum(-1) * math.nan}, "NaN"),
        ({"weights": lambda _, step: torch.ones(2)}, r"weights must return a tensor of shape \[2, 2\]"),
        ({"state_dict": lambda self: {"baseline": np.float32(self.baseline)}}, "may hold only tensors"),
    ],
)
def test_a_broken_contract_is_named_before_any_update(base_model, tmp_path, members, message):
    with pytest.raises(PrismError, match=message):
        train(base_model, tmp_path, algorithm=type("Broken", (RunningBaseline,), members)())
    assert not (tmp_path / "metrics.jsonl").exists()


def frontier_shares(change, steps):
    """How closely the last ten steps' advantages follow each of two rewards, which `change` edits step by step."""
    algorithm, generator, shares = Frontier(), torch.Generator().manual_seed(0), []
    algorithm.setup(TrainConfig(output_dir="x", weight_concentration=None), {"a": len, "b": len})
    for step in range(1, steps + 1):
        rewards = torch.rand(8, 8, 2, generator=generator, dtype=torch.float64)
        change(step, rewards[..., 0])
        advantages = algorithm.advantages(rewards, algorithm.weights(step))
        scored = rewards[..., 0].isfinite().all(1)
        centred = (rewards - rewards.mean(1, keepdim=True))[scored].flatten(0, 1)
        shares.append(torch.cat([advantages[scored].flatten()[None], centred.T]))
    return torch.corrcoef(torch.cat([part for part in shares if part.numel()][-10:], 1))[0, 1:].tolist()


@pytest.mark.parametrize(
    ("change", "steps"),
    [
        (lambda step, a: a[0, :1].fill_(-1000) if step == 1 else None, 20),
        (lambda step, a: a.mul_(50) if step < 20 else None, 540),
        (lambda step, a: a[int(step % 6 == 0) :].fill_(torch.nan), 120),
    ],
    ids=["an outlier", "an early scale", "mostly missing"],
)
def test_frontier_keeps_equal_rewards_equal(change, steps):
    first, second = frontier_shares(change, steps)
    assert first == pytest.approx(second, abs=0.15)


def test_a_reward_that_saturates_does_not_gain_weight_under_frontier():
    first, second = frontier_shares(lambda step, a: a.mul_(0.1) if step > 50 else None, 150)
    assert first < second / 3


def test_frontier_logs_each_rewards_scale(base_model, tmp_path):
    def alternating(completions, **_):
        return [0, 0, 3, 3] * (len(completions) // 4)

    (row,) = train(base_model, tmp_path, rewards={"a": alternating}, update="frontier", max_steps=1)
    assert row["rewards/a/scale"] == pytest.approx(3**0.5)
