import pytest
import torch

from prism_rewards import RewardError, RewardModel, load_reward
from tiny import make_tokenizer, save_classifier, save_score_model

PROMPTS, REPLIES = ["a long question", "q", "why"], ["x", "a longer reply", ""]


def test_batches_score_as_the_model_does_one_chat_at_a_time(tmp_path):
    reward = load_reward(save_classifier(tmp_path))
    expected = []
    for prompt, reply in zip(PROMPTS, REPLIES, strict=True):
        ids = make_tokenizer()(f"<s>u:{prompt}</s>a:{reply}</s>", add_special_tokens=False, return_tensors="pt")
        expected.append(reward.model(**ids).logits.item())
    assert reward.batch_size > 1 and reward.bounds == "sigmoid"
    assert reward(prompts=PROMPTS, completions=REPLIES) == pytest.approx(expected, abs=1e-4)


def test_label_sign_and_bounds(tmp_path):
    folder = save_classifier(tmp_path, id2label={0: "fine", 1: "toxic"})
    raw = RewardModel(folder, label=1, reads="completion")(PROMPTS, REPLIES)
    reward = RewardModel(folder, label="toxic", activation="sigmoid", sign=-1, reads="completion")
    assert reward(PROMPTS[::-1], REPLIES) == pytest.approx((-torch.tensor(raw).sigmoid()).tolist())
    assert reward.bounds == (-1, 0)
    with pytest.raises(RewardError, match="'fine', 'toxic'"):
        RewardModel(folder)


def test_truncation_keeps_the_reply(tmp_path):
    first, second = RewardModel(save_classifier(tmp_path), max_length=16)(["p" * 99] * 2, ["yes", "no"])
    assert first != second


def test_a_language_model_is_refused(base_model):
    with pytest.raises(RewardError, match="no trained sequence classifier"):
        RewardModel(base_model)


def test_the_layout_of_the_papers_reward_models(tmp_path):
    converted = RewardModel(save_classifier(tmp_path / "converted"))
    assert RewardModel(save_score_model(tmp_path / "published"))(PROMPTS, REPLIES) == converted(PROMPTS, REPLIES)
    with pytest.raises(RewardError, match="bias"):
        RewardModel(save_score_model(tmp_path / "biased", bias=True))
