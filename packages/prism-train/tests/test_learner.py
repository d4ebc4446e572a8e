import dataclasses

import pytest
import torch

from prism_infer import PrismError
from prism_train.learner import head
from prism_train.learner.objectives import Frozen, Imitate, Reinforce
from runs import fixed_rollouts, make_learner, start_policy, state, update_errors

RULES = ["branch", "frontier"]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("update", RULES)
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2", {"gradient_accumulation_steps": 1, "max_grad_norm": 0}),
        ("qwen2", {"gradient_accumulation_steps": 7, "max_grad_norm": 0, "gradient_checkpointing": True}),
        ("llama", {"lora_rank": 4, "max_grad_norm": 0.05, "learning_rate": 1}),
        ("phi", {"num_iterations": 2}),
        ("gpt2", {"lora_rank": 4, "gradient_checkpointing": True}),
        ("gemma2", {"gradient_checkpointing": True}),
    ],
)
def test_update_equals_the_plain_reference(kind, settings, update, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 259 * 7)
    assert max(update_errors(kind, 2, update=update, **settings)[1]) < 3e-5


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 4}, {"dtype": "bfloat16"}, {"kind": "gemma2"}, {"kind": "phi"}])
def test_negative_advantages_never_reach_the_backbone(settings):
    results = []
    for scale in (1, 1000):
        learner, _ = make_learner(update="branch", **settings)
        before = state(learner)[0]
        learner.update(fixed_rollouts("branch", negative_scale=scale), 1)
        results.append((torch.cat([p.flatten() for p in learner.backbone.model.parameters()]), learner.offsets))
        assert not torch.equal(state(learner)[0], before)
    (weights, offsets), (other_weights, other_offsets) = results
    assert torch.equal(weights, other_weights) and torch.equal(offsets[:2], other_offsets[:2])
    assert not torch.equal(offsets[2], other_offsets[2])


def test_prompts_are_computed_once_and_logits_come_in_chunks(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 259 * 7)
    learner, _ = make_learner(update="branch", gradient_accumulation_steps=1)
    tokens, rows, softmax = [], [], torch.Tensor.log_softmax
    learner.backbone.model.model.norm.register_forward_hook(lambda _, args, out: tokens.append(out.shape[1]))
    monkeypatch.setattr(torch.Tensor, "log_softmax", lambda x, dim: rows.append(len(x)) or softmax(x, dim))
    learner.update(fixed_rollouts("branch"), 1)
    stems, tail = 6 + 0 + 2 + 11, (3 + 2 + 3 + 3) + (62 - 16)
    assert tokens == [stems + 2 * tail, tail] and max(rows) <= 16


def test_dropout_is_off_and_only_the_mixtures_ratio_starts_at_one():
    ratios = {}
    for update in RULES:
        learner, _ = make_learner("gpt2", update=update, lora_rank=4, gradient_checkpointing=True)
        (batch,) = fixed_rollouts(update).split(1, 3, torch.device("cpu"))
        first, second = (learner.backend.module(batch, 20 * learner.offsets)[1] for _ in range(2))
        assert first == second and learner.backbone.model.config.resid_pdrop > 0
        ratios[update] = (second["clip_ratio"].item(), (second["loss"] + batch.advantages.sum()).abs().item())
    assert ratios["frontier"] == (0, pytest.approx(0, abs=1e-5)) and min(ratios["branch"]) > 0


def test_the_pad_id_changes_no_loss():
    losses = []
    for pad in (0, 2):
        learner, _ = make_learner("gemma2", update="branch")
        learner.backbone.model.config.pad_token_id = pad
        rollouts = fixed_rollouts("branch", slice(1))
        rollouts.groups[0] = dataclasses.replace(
            rollouts.groups[0], prompt_ids=[2, 0, 2, 5], completions=[[5, 2], [0, 0, 2], [2], [7]]
        )
        (batch,) = rollouts.split(1, 3, torch.device("cpu"))
        assert batch.tokens.tolist() == [5, 2, 0, 0, 2, 2, 7]
        losses.append(learner.backend.module(batch, learner.offsets)[1]["loss"])
    assert losses[0] == losses[1]


def test_tiny_steps_add_up_under_bfloat16():
    learner, _ = make_learner(update="frontier", dtype="bfloat16", optim="adamw", learning_rate=1e-6)
    norm = learner.backbone.model.model.norm.weight
    assert (norm == 1).all()
    for step in range(1, 4):
        learner.update(fixed_rollouts("frontier"), step)
    assert (norm != 1).float().mean() > 0.9


def test_a_non_finite_loss_changes_no_weight():
    learner, _ = make_learner(update="branch")
    before, rollouts = state(learner), fixed_rollouts("branch")
    rollouts.advantages[3, 0, 0] = torch.nan
    with pytest.raises(PrismError, match="loss is not finite at step 1"):
        learner.update(rollouts, 1)
    assert all(map(torch.equal, before, state(learner)))


@pytest.mark.parametrize("update", RULES)
def test_kl_to_the_base_pulls_towards_it(update):
    learner, config = make_learner(update=update, beta=1.0, max_grad_norm=0, learning_rate=1e-3)
    base = start_policy("qwen2")
    base.offsets = torch.zeros_like(base.offsets[:1])
    learner.backend.module.objective = Reinforce(config, base.config, Frozen(base, config.temperature))
    rollouts = fixed_rollouts(update)
    rollouts.advantages.zero_()
    first, second = (learner.update(rollouts, step)["kl"] for step in (1, 2))
    assert 0 < second < first


def test_distillation_gradient_equals_autograd():
    teacher, (batch,) = Frozen(start_policy("phi"), 0.7), fixed_rollouts("branch").split(1, 3, torch.device("cpu"))
    student = start_policy("phi").model.requires_grad_(True)
    features = torch.randn(1, len(batch.tokens), 32, requires_grad=True)
    inputs = [features, student.lm_head.weight, student.lm_head.bias]
    ours = Imitate(teacher, (0.5, 0.6, -0.1))(batch, features, head.Head(student, 0.7, torch.float32))["loss"]
    logprobs = (student.lm_head(features[0]) / 0.7).log_softmax(-1)
    plain = (logprobs.exp() * (logprobs - teacher.head.logprobs(teacher.features(batch, (0.5, 0.6, -0.1))))).sum()
    torch.testing.assert_close(
        [ours, *torch.autograd.grad(ours, inputs)], [plain, *torch.autograd.grad(plain, inputs)], atol=1e-4, rtol=1e-4
    )
