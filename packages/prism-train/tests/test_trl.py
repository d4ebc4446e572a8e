import pytest
import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer
from trl.rewards import accuracy_reward, get_soft_overlong_punishment, think_format_reward

import prism_rewards
from blends import plain_logprobs
from prism_core import gdpo_advantages, sum_advantages
from prism_infer import Policy
from prism_rewards.references import BUILT_IN
from prism_train import TrainConfig
from prism_train.learner.learner import Learner
from prism_train.learner.objectives import Reinforce
from prism_train.ranks.cluster import Cluster
from prism_train.rollout.rollouts import Rollouts
from runs import even, fixed_rollouts, low, train
from tiny import make_model, save_classifier

CHATS = Dataset.from_list(
    [
        {"prompt": [{"role": "user", "content": text}], "ground_truth": "A", "solution": "$2$"}
        for text in ("a", "bb", "ccc")
    ]
)


def trl_step(model, folder, rewards, **settings):
    """One real step. Returns the trainer, the rewards [B,G,N] that it saw and its advantages [B,G]."""
    config = GRPOConfig(
        str(folder),
        max_steps=1,
        per_device_train_batch_size=12,
        num_generations=4,
        max_completion_length=6,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    trainer = GRPOTrainer(model, rewards, config, CHATS)
    trainer.train()
    seen = torch.tensor([list(values) for values in trainer._logs["rewards"].values()]).T
    return trainer, seen.reshape(3, 4, -1), torch.tensor(list(trainer._logs["advantages"])).view(3, 4)


@pytest.mark.parametrize(
    ("mode", "ours"), [("sum_then_normalize", sum_advantages), ("normalize_then_sum", gdpo_advantages)]
)
def test_advantages_equal_trls(base_model, tmp_path, mode, ours):
    _, rewards, advantages = trl_step(
        base_model, tmp_path, [low, even], multi_objective_aggregation=mode, reward_weights=[1, 3]
    )
    assert advantages.abs().max() > 0.5
    torch.testing.assert_close(ours(rewards, [1, 3]), advantages, atol=1e-5, rtol=0)


def test_our_rewards_run_in_trl(base_model, tmp_path):
    model = prism_rewards.RewardModel(save_classifier(tmp_path / "judge"))
    verl = prism_rewards.from_verl(lambda ground_truth, **_: ord(ground_truth), key="code")
    trainer, rewards, _ = trl_step(base_model, tmp_path, [*BUILT_IN.values(), model, verl])
    assert trainer.reward_func_names == [*BUILT_IN, "judge", "code"]
    assert rewards.isfinite().all() and rewards[..., -2].std() > 0 and (rewards[..., -1] == 65).all()


def test_trls_rewards_run_in_ours(base_model, tmp_path):
    rewards = {"think": think_format_reward, "right": accuracy_reward, "short": get_soft_overlong_punishment(8, 4)}
    (row,) = train(base_model, tmp_path, rewards=rewards, dataset=CHATS, max_steps=1)
    assert (row["rewards/think/mean"], row["rewards/right/mean"]) == (0, 0) and -0.5 <= row["rewards/short/mean"] < 0


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "dapo", "mask_truncated_completions": True},
        {"loss_type": "grpo", "beta": 0.1, "use_bias_correction_kl": False},
        {"loss_type": "dr_grpo", "beta": 0.1, "use_bias_correction_kl": True, "mask_truncated_completions": True},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.03, "epsilon_high": 0.05},
    ],
)
def test_the_loss_and_its_gradient_equal_trls(base_model, tmp_path, settings):
    random, groups = torch.Generator().manual_seed(0), fixed_rollouts("frontier").groups
    pairs = [(group.prompt_ids, ids) for group in groups for ids in group.completions]
    exact = torch.cat([plain_logprobs(make_model(), *pair, temperature=0.7).detach() for pair in pairs])
    old, reference = exact + 0.25 * torch.randn(2, len(exact), generator=random)
    advantages, finished = torch.randn(4, 4, 1, generator=random), torch.rand(4, 4, generator=random) < 0.7
    shared = settings | {"temperature": 0.7, "max_completion_length": 12, "num_generations": 4, "use_cpu": True}

    own = {"lora_rank": 0, "dtype": "float32", "prompts_per_step": 4, "gradient_accumulation_steps": 3}
    config = TrainConfig(output_dir="unused", method="gdpo", **shared, **own)
    policy = Policy.from_base(base_model, dtype="float32")
    learner = Learner(policy, Reinforce(config, policy.config.branches), config, Cluster(config))
    kl = reference if config.beta else None
    ours = learner.update(Rollouts(groups, torch.ones(4, 1), advantages, None, old, kl, finished), 1)

    def padded(rows, side="right"):
        return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True, padding_side=side)

    prompts, replies = zip(*pairs, strict=True)
    lengths = list(map(len, replies))
    mask = padded([[1] * n for n in lengths]) * (finished.view(-1, 1) if config.mask_truncated_completions else 1)
    inputs = {
        "prompt_ids": padded(prompts, "left"),
        "prompt_mask": padded([[1] * len(ids) for ids in prompts], "left"),
        "completion_ids": padded(replies),
        "completion_mask": mask,
        "advantages": advantages.flatten(),
        "old_per_token_logps": padded(old.split(lengths)),
        "ref_per_token_logps": padded(reference.split(lengths)),
        "num_items_in_batch": mask.sum().float(),
    }
    sizes = {"per_device_train_batch_size": 16, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    trl = GRPOTrainer(base_model, [low], GRPOConfig(str(tmp_path), **shared, **sizes), CHATS)
    trl.current_gradient_accumulation_steps = 1
    loss = trl._compute_loss(trl.model.train(), inputs)
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(trl.model.parameters()))])
    assert 0 < ours["clip_ratio"] < 1
    assert (ours["loss"], ours["grad_norm"]) == pytest.approx((loss.item(), gradient.norm().item()), rel=1e-3)
