import dataclasses
import math

import pytest
import torch

from prism_core import token_logprobs
from prism_infer import Policy, PrismError
from prism_infer.model import packed_attention
from prism_infer.model.packing import Group
from prism_train.learner import head
from prism_train.learner.frozen import Frozen
from prism_train.learner.micro_batch import micro_batches
from prism_train.learner.objectives import Imitate
from prism_train.learner.routing import Forward
from prism_train.rollout.rollouts import Rollouts
from runs import fixed_rollouts, make_learner, start_policy, state, update_errors
from tiny import branch_logits, make_model, make_tokenizer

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
        ("llama", {"num_iterations": 2, "epsilon_high": 0.05}),
        ("gpt2", {"lora_rank": 4, "gradient_checkpointing": True}),
        ("gemma2", {"gradient_checkpointing": True}),
        ("granite", {}),
        ("gpt_oss", {"learning_rate": 0.02}),
        ("falcon", {"gradient_checkpointing": True}),
    ],
)
def test_update_equals_the_plain_reference(kind, settings, update, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 259 * 7)
    monkeypatch.setattr(packed_attention, "ROW_QUERIES", 5)
    monkeypatch.setitem(packed_attention.MASK_ENTRIES, "cpu", 200)  # so that attention is recomputed, block by block
    assert max(update_errors(kind, 2, update=update, **settings)[1]) < 3e-5


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 4}, {"dtype": "bfloat16"}, {"kind": "gemma2"}, {"kind": "phi"}])
def test_negative_advantages_never_reach_the_backbone(settings):
    results = []
    for scale in (1, 1000):
        learner, _ = make_learner(update="branch", **settings)
        before = state(learner)[0]
        learner.update(fixed_rollouts("branch", negative_scale=scale), 1)
        results.append((torch.cat([p.flatten() for p in learner.backbone.model.parameters()]), learner.offsets.values))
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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("num_iterations", [1, 2])
def test_dropout_is_off_and_the_mixtures_ratio_starts_at_one(dtype, num_iterations):
    learner, _ = make_learner("gpt2", lora_rank=4, dtype=dtype, num_iterations=num_iterations, epsilon=1e-6)
    rollouts = learner.with_old_logprobs(fixed_rollouts("frontier"))
    assert learner.backbone.model.config.resid_pdrop > 0 and (rollouts.old_logprobs is None) == (num_iterations == 1)
    assert learner.update(rollouts, 1)["clip_ratio"] == 0
    assert num_iterations == 1 or learner.update(rollouts, 1)["clip_ratio"] > 0.5


def test_a_branchs_ratio_is_over_the_mixture_and_does_not_start_at_one():
    learner, _ = make_learner(update="branch", epsilon=1e-6)
    assert learner.update(fixed_rollouts("branch"), 1)["clip_ratio"] > 0.3


@pytest.mark.parametrize(("epsilon_high", "loss", "clipped"), [(None, -1.2, 1), (0.28, -1.28, 1), (0.6, -1.5, 0)])
def test_the_upper_clip(epsilon_high, loss, clipped):
    learner, _ = make_learner(num_iterations=2, epsilon_high=epsilon_high)
    rollouts = learner.with_old_logprobs(fixed_rollouts("frontier"))
    at_ratio = {"old_logprobs": rollouts.old_logprobs - math.log(1.5), "advantages": torch.ones(4, 4, 1)}
    metrics = learner.update(dataclasses.replace(rollouts, **at_ratio), 1)
    assert (metrics["loss"], metrics["clip_ratio"]) == (pytest.approx(loss), clipped)


def test_the_gap_to_the_samplers_logprobs_is_measured():
    learner, _ = make_learner(num_iterations=2, gradient_accumulation_steps=3)
    rollouts = learner.with_old_logprobs(fixed_rollouts("frontier"))
    errors = torch.zeros(62)
    errors[0], errors[-1] = 0.4, -0.22
    rollouts = dataclasses.replace(rollouts, sampler_logprobs=rollouts.old_logprobs + errors)
    assert learner.update(rollouts, 1)["sampler_logprob_gap"] == pytest.approx(0.01, abs=1e-6)


@pytest.mark.parametrize("kind", ["qwen2", "gemma2"])
def test_a_token_that_equals_the_pad_id_counts_like_any_other(kind):
    """Id 0 pads these models, and 2 ends their text. Masking by id, in place of length, would drop them."""
    groups = [Group([0, 5, 0, 2, 0], [[5, 0], [0, 0, 2], [2], [0]]), Group([0], [[0, 7, 0, 0], [9], [2, 0], [0]])]
    learner, config = make_learner(kind, prompts_per_step=2, gradient_accumulation_steps=1)
    coefficients, offsets = torch.tensor([0.7, 0.5, -0.2]), start_policy(kind).scaled_offsets
    expected = [
        token_logprobs(
            torch.einsum("k,ktv->tv", coefficients, branch_logits(make_model(kind), offsets, group.prompt_ids, ids)),
            torch.tensor(ids),
            temperature=config.temperature,
        )
        for group in groups
        for ids in group.completions
    ]
    metrics = learner.update(Rollouts(groups, coefficients.expand(2, -1), torch.ones(2, 4, 1)), 1)
    assert metrics["surprisal"] == pytest.approx(-torch.cat(expected).mean().item(), abs=1e-5)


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
    base = Frozen(Policy.from_model(make_model("qwen2"), make_tokenizer()), lambda _: (1.0,), 0.7)
    learner, _ = make_learner(update=update, reference=base, beta=1.0, max_grad_norm=0, learning_rate=1e-3)
    rollouts = learner.with_reference_logprobs(fixed_rollouts(update))
    rollouts.advantages.zero_()
    first, second = (learner.update(rollouts, step)["kl"] for step in (1, 2))
    assert 0 < second < first


def test_distillation_gradient_equals_autograd():
    teacher = Frozen(start_policy("phi"), lambda _: (0.5, 0.6, -0.1), 0.7)
    (batch,) = micro_batches(
        Rollouts.unweighted(fixed_rollouts("branch").groups), [16], start_policy("phi").config, torch.device("cpu")
    )
    policy = start_policy("phi")
    student = policy.model.requires_grad_(True)
    features = torch.randn(1, len(batch.tokens), 32, requires_grad=True)
    inputs = [features, student.lm_head.weight, student.lm_head.bias]
    ours = Imitate(teacher)(Forward(batch, features, head.Head(policy, 0.7, torch.float32), False))["loss"]
    logprobs = (student.lm_head(features[0]) / 0.7).log_softmax(-1)
    plain = (logprobs.exp() * (logprobs - teacher.head.logprobs(teacher.mix(batch)))).sum()
    torch.testing.assert_close(
        [ours, *torch.autograd.grad(ours, inputs)], [plain, *torch.autograd.grad(plain, inputs)], atol=1e-4, rtol=1e-4
    )
