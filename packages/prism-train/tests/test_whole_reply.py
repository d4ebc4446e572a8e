"""Rewards see the whole reply, as one turn, under any template."""

import pytest
from datasets import Dataset

from prism_infer import Policy
from prism_train import TrainConfig, evaluate, warm_start
from runs import SETTINGS, train
from tiny import TEMPLATE, make_tokenizer, save_model, save_reciting

ROWS = Dataset.from_dict({"prompt": ["q"] * 2, "ground_truth": ["B"] * 2})
OPENS = TEMPLATE.replace("a:", "a:<think>\n")
REWARDS = {"format": "choice_format", "correct": "choice_correctness", "length": {"use": "tool_length", "max_words": 1}}


def scores(tmp_path, model, rewards=REWARDS, rows=ROWS):
    """In training, which evaluation must agree with."""
    (row,) = train(model, tmp_path / "run", rewards=rewards, dataset=rows, max_steps=1, max_completion_length=8)
    trained = [row[f"rewards/{name}/mean"] for name in rewards]
    (result,) = evaluate(tmp_path / "run", dataset=rows, rewards=rewards)
    assert [estimate.mean for estimate in result.rewards.values()] == trained
    return trained


@pytest.mark.parametrize(
    ("template", "pieces", "expected"),
    [
        (OPENS, ["So.", "</think><answer>B</answer>"], [1, 1, 1]),
        (TEMPLATE, ["<think>So.", "</think><answer>B</answer>"], [1, 1, 1]),
        (TEMPLATE, ["So.", "</think><answer>B</answer>"], [0, 1, 0]),
        (OPENS, ["Maybe \\boxed{B}", " or"], [0, 0, 0]),
        (TEMPLATE, ["<think>Maybe <answer>B</answer>", " or"], [0, 0, 0]),
    ],
)
def test_built_in_rewards_know_who_opened_the_thought(tmp_path, template, pieces, expected):
    assert scores(tmp_path, save_reciting(tmp_path / "m", make_tokenizer(template), pieces)) == expected


def test_tag_in_prompt_cannot_contradict_the_template(tmp_path):
    model = save_reciting(tmp_path / "m", make_tokenizer(), ["So.", "</think><answer>B</answer>"])
    assert scores(tmp_path, model, {"format": {"use": "choice_format", "tag_in_prompt": True}}) == [0]


def test_tags_that_are_special_tokens_reach_the_rewards(tmp_path):
    tokenizer, tags = make_tokenizer(), ["<think>", "</think>", "<answer>", "</answer>"]
    tokenizer.add_special_tokens({"additional_special_tokens": tags})
    model = save_reciting(tmp_path / "m", tokenizer, [tags[0], "So.", *tags[1:3], "B", tags[3]])
    assert scores(tmp_path, model) == [1, 1, 1]


def test_a_prefill_is_the_start_of_the_reply(tmp_path):
    prompt = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "<think>"}]
    model = save_reciting(tmp_path / "m", make_tokenizer(), ["So.", "</think><answer>B</answer>"])
    rewards = REWARDS | {"turns": lambda prompts, **_: list(map(len, prompts))}
    assert scores(tmp_path, model, rewards, Dataset.from_list([{"prompt": prompt, "ground_truth": "B"}] * 2)) == [1] * 4


def test_the_warm_start_teaches_whole_replies_and_the_templates_end_of_turn(tmp_path, caplog):
    base = save_model(tmp_path / "base", initializer_range=0.05, eos_token_id=[2, 0])
    make_tokenizer(OPENS.replace("{{ eos_token }}", "<pad>")).save_pretrained(base)
    rows = Dataset.from_dict({"prompt": ["q"], "completion": ["<think>\nabcdefgh"]})
    settings = {"warm_start_steps": 120, "warm_start_learning_rate": 1e-2, "lora_rank": 0, "prompts_per_step": 1}
    folder = warm_start(base, rows, TrainConfig(output_dir=tmp_path / "run", **SETTINGS | settings))
    (reply,) = Policy.from_pretrained(folder).generate(["q"], max_new_tokens=20)
    assert (reply.text, reply.token_ids[-1]) == ("abcdefgh", 0)
    assert "1 of the warm start's 1 replies are over max_completion_length=6" in caplog.text
