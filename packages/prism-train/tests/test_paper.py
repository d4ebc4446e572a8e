"""PRISM against the paper's equations, and what the paper's recipes need."""

import pytest
import torch

from equations import errors_against_the_paper
from prism_infer import Policy, PrismError
from prism_train import TrainConfig, distill
from runs import DATA, fixed_rollouts, make_learner, saved_tensors, state, train, trainer
from tiny import save_model


# Gemma scales its embeddings up, so a prefix's small change keeps fewer of float32's digits.
@pytest.mark.parametrize(("kind", "tolerance"), [("llama", 3e-5), ("qwen2", 3e-5), ("gemma2", 3e-4)])
def test_a_step_is_equations_12_to_17(tmp_path, kind, tolerance):
    errors = errors_against_the_paper(save_model(tmp_path / "model", kind), tmp_path / "run", seed=1)
    assert max(errors) < tolerance


def test_by_default_each_branch_learns_from_one_fixed_mixture(base_model, tmp_path):
    run = trainer(base_model, tmp_path)
    coefficients = torch.cat([run.algorithm.coefficients(run.algorithm.weights(step)) for step in range(1, 9)])
    torch.testing.assert_close(coefficients, torch.tensor([0.525, 0.525, -0.05]).expand(16, -1))
    assert run.algorithm.advantages(torch.rand(2, 4, 2), run.algorithm.weights(1)).shape == (2, 4, 3)
    assert TrainConfig(output_dir="x", update="frontier").concentration == 0.5


def test_mini_batches_keep_each_groups_own_values():
    learner, _ = make_learner(num_iterations=2)
    whole = learner.with_old_logprobs(fixed_rollouts("branch"))
    even, odd = whole.mini_batches(2)
    assert (even.groups, odd.groups) == (whole.groups[::2], whole.groups[1::2])
    assert torch.equal(odd.advantages, whole.advantages[1::2]) and torch.equal(
        odd.coefficients, whole.coefficients[1::2]
    )
    torch.testing.assert_close(odd.old_logprobs, learner.with_old_logprobs(odd).old_logprobs)


def test_dropout_acts_in_the_update_only_and_survives_checkpointing():
    def after_two_updates(**settings):
        learner, _ = make_learner(lora_rank=4, learning_rate=1, **settings)
        torch.manual_seed(1)
        for step in (1, 2):
            learner.update(learner.with_old_logprobs(fixed_rollouts("branch")), step)
        return learner

    plain, dropped = after_two_updates(), after_two_updates(lora_dropout=0.5)
    checkpointed = after_two_updates(lora_dropout=0.5, gradient_checkpointing=True)
    assert (state(plain)[0] - state(dropped)[0]).abs().max() > 1e-3
    torch.testing.assert_close(state(checkpointed), state(dropped))
    first, second = (dropped.with_old_logprobs(fixed_rollouts("branch")).old_logprobs for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_sampling_and_the_update_read_the_same_inserted_prefix(tmp_path, kind):
    settings = {"insert_prefix": True, "prefix_length": 2, "lora_dropout": 0.3, "beta": 0.1}
    rows = train(save_model(tmp_path / "model", kind), tmp_path / "run", **settings)
    assert max(row["sampler_logprob_gap"] for row in rows) < 1e-4 and abs(rows[0]["kl"]) < 1e-6
    policy = Policy.from_pretrained(tmp_path / "run")
    assert policy.tokenizer.decode(policy.config.inserted_ids) == "\n\n"


def test_the_papers_settings_resume_exactly(base_model, tmp_path):
    settings = {"insert_prefix": True, "prefix_learning_rate": None, "lora_dropout": 0.3, "mini_batch_size": 4}
    settings |= {"max_steps": None, "num_train_epochs": 1.5}
    straight = train(base_model, tmp_path / "straight", **settings)
    train(base_model, tmp_path / "parts", **settings | {"num_train_epochs": 0.5})
    assert train(base_model, tmp_path / "parts", **settings) == straight and len(straight) == 4
    assert saved_tensors(tmp_path / "parts") == saved_tensors(tmp_path / "straight")


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, 100),
        ({"num_train_epochs": 2}, 25),
        ({"num_train_epochs": 0.1}, 2),
        ({"num_train_epochs": 2, "max_steps": 3}, 3),
    ],
)
def test_epochs_round_up_and_max_steps_overrides_them(settings, steps):
    assert TrainConfig(output_dir="x", **settings).steps_for(100) == steps


def test_a_baseline_inserts_nothing(base_model, tmp_path):
    train(base_model, tmp_path, method="gdpo", insert_prefix=True, max_steps=1)
    assert Policy.from_pretrained(tmp_path).config.inserted_ids == ()


def test_the_inserted_prefix_counts_against_the_context(base_model, tmp_path):
    assert trainer(base_model, tmp_path, max_completion_length=502).prompts.numbers == list(range(len(DATA)))
    with pytest.raises(PrismError, match="over the limit of 9"):
        trainer(base_model, tmp_path, max_completion_length=502, insert_prefix=True)


def test_a_student_learns_an_inserted_prefix_without_having_one(base_model, tmp_path):
    train(base_model, tmp_path / "run", insert_prefix=True, max_completion_length=2, eval_dataset=DATA)
    settings = {"dtype": "float32", "learning_rate": 5e-3, "progress": False}
    brief, long = (distill(tmp_path / "run", tmp_path / str(n), max_steps=n, **settings) for n in (1, 40))
    assert long["kl_per_token"] < brief["kl_per_token"] / 2
    assert Policy.from_pretrained(tmp_path / "40").config.inserted_ids == ()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mini_batch_size": 12}, "multiple of num_generations=8"),
        ({"mini_batch_size": 24}, "divides a step's 64"),
        ({"lora_rank": 0, "lora_dropout": 0.1}, "needs LoRA"),
        ({"weight_concentration": 0}, "greater than 0"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        TrainConfig(output_dir="x", **settings)
