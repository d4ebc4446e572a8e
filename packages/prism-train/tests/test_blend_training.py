"""Training a blend, and rewards that are always on."""

import pytest
import torch

from blends import blend_update_errors
from prism_infer import Policy, PrismError
from prism_train import TrainConfig, calibrate, evaluate, tune
from prism_train.algorithms.blend import Blend
from prism_train.algorithms.frontier import Frontier
from runs import DATA, even, low, saved_tensors, train

THREE = {"low": low, "format": "tool_format", "even": even}


def high(completion_ids, **_):
    return [1 - score for score in low(completion_ids)]


def set_up(kind, **settings):
    algorithm, shares = kind(), {"low": 1, "format": 1, "even": 2}
    method = {"method": "blend"} if kind is Blend else {"update": "frontier"}
    config = TrainConfig(output_dir="unused", reward_weights=shares, always_on=["format"], **method | settings)
    algorithm.setup(config, THREE)
    return algorithm


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("kind", "lora_rank"), [("qwen2", 0), ("qwen2", 4), ("gpt2", 0), ("falcon", 4)])
def test_an_update_equals_the_formula_row_by_row(kind, lora_rank, checkpointing):
    settings = {"gradient_accumulation_steps": 3, "gradient_checkpointing": checkpointing, "learning_rate": 0.03}
    assert max(blend_update_errors(kind, lora_rank=lora_rank, **settings)) < 1e-4


def test_one_run_learns_both_ends_of_opposed_rewards(base_model, tmp_path):
    settings = {"max_steps": 40, "prompts_per_step": 4, "num_generations": 16, "default_weight_share": 0}
    settings |= {"blend_learning_rate": 1e-2, "learning_rate": 1e-4, "max_completion_length": 2}
    train(base_model, tmp_path, rewards={"low": low, "high": high}, method="blend", **settings)
    ends = [{"low": 1, "high": 0}, {"low": 0, "high": 1}]
    first, second = evaluate(tmp_path, weights=ends, dataset=DATA, rewards={"low": low}, samples=16)
    assert first.rewards["low"].mean > 0.7 and second.rewards["low"].mean < 0.3


@pytest.mark.parametrize(
    "settings", [{}, {"lora_rank": 0}, {"dtype": "bfloat16"}, {"mini_batch_size": 4, "beta": 0.1, "lora_dropout": 0.1}]
)
def test_resuming_is_exact(base_model, tmp_path, settings):
    settings = settings | {"method": "blend", "eval_dataset": DATA, "eval_steps": 2}
    straight = train(base_model, tmp_path / "straight", **settings)
    train(base_model, tmp_path / "resumed", max_steps=2, **settings)
    assert train(base_model, tmp_path / "resumed", **settings) == straight
    assert saved_tensors(tmp_path / "resumed") == saved_tensors(tmp_path / "straight")
    assert "eval/steering/low/gain" in straight[-1] and straight[-1]["rewards/low/mean_at_default"] is not None
    assert "dtype" in settings or max(row["sampler_logprob_gap"] for row in straight) < 1e-4


def test_the_adapters_go_where_the_shared_one_does(base_model, tmp_path):
    train(base_model, tmp_path, method="blend", max_steps=1, lora_target_modules=["v_proj"], blend_rank=3)
    adapters = Policy.from_pretrained(tmp_path).reward_adapters
    assert (list(adapters.layers), adapters.rank) == ([f"model.layers.{i}.self_attn.v_proj" for i in (0, 1)], 3)


def test_tune_and_calibrate_take_a_blend(base_model, tmp_path):
    train(base_model, tmp_path, method="blend", max_steps=1, eval_dataset=DATA)
    preset = tune(tmp_path, budget=64).preset
    assert preset.gamma == 0 and Policy.from_pretrained(tmp_path).config.presets == {"tuned": preset}
    assert calibrate(tmp_path, budget=64).tried


@pytest.mark.parametrize("kind", [Blend, Frontier])
def test_a_reward_that_is_always_on_keeps_its_share_of_every_draw(kind):
    weights = set_up(kind, prompts_per_step=64, default_weight_share=0).weights(1)
    assert (weights[:, 1] == 0.25).all() and weights[:, 0].min() < 0.05 and weights[:, 0].max() > 0.7
    torch.testing.assert_close(weights.sum(1), torch.ones(64).double(), atol=1e-6, rtol=0)


def test_it_teaches_even_with_all_weight_on_another_reward():
    blend, weights = set_up(Blend, prompts_per_step=1), torch.tensor([[0.75, 0.25, 0]])
    assert blend.coefficients(weights).tolist() == [[1, 0]]
    rewards = torch.tensor([[[0.5, 1, 0], [0.5, 0, 9]]]).double()
    assert blend.advantages(rewards, weights)[0].tolist() == pytest.approx([0.707, -0.707], abs=1e-3)


@pytest.mark.parametrize(("method", "at_an_end"), [("blend", (1, 0)), ("prism", (0.75, 0.25, 0, 0)), ("gdpo", None)])
def test_the_saved_policy_has_no_weight_for_it(base_model, tmp_path, method, at_an_end):
    settings = {"reward_weights": {"low": 1, "format": 1, "even": 2}, "always_on": ["format"], "gamma": 0}
    metrics = train(base_model, tmp_path, rewards=THREE | {"format": high}, method=method, max_steps=2, **settings)
    config = Policy.from_pretrained(tmp_path).config
    assert config.rewards == (["low", "even"] if at_an_end else [])
    if at_an_end:
        assert metrics[0]["rewards/low/mean_at_default"] is not None
        assert config.coefficients({"low": 1, "even": 0}) == at_an_end
        assert method == "blend" or config.coefficients({"low": 1, "even": 0}, strength=4)[1] == 0.25
        with pytest.raises(PrismError, match="'format' is always on and takes no weight"):
            config.coefficients({"low": 1, "even": 1, "format": 0})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"always_on": ["lo"]}, "'lo', which is no reward; choose from low, even"),
        ({"always_on": ["low"], "method": "blend"}, "two or more besides always_on"),
        ({"always_on": ["low", "even"]}, "leaves no reward"),
        ({"always_on": ["low"], "reward_weights": {"low": 0, "even": 1}}, "must be above 0"),
    ],
)
def test_mistakes_are_named(base_model, tmp_path, settings, message):
    with pytest.raises(PrismError, match=message):
        train(base_model, tmp_path, **settings)
