import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.rewards import accuracy_reward, get_soft_overlong_punishment, think_format_reward

import prism_rewards
from prism_core import gdpo_advantages, sum_advantages
from prism_rewards.references import BUILT_IN
from runs import even, low, train
from tiny import save_classifier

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
