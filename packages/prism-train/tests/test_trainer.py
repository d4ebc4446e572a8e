import json
import shutil
from statistics import fmean

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from prism_infer import Policy, PrismError
from prism_train import TrainConfig
from runs import DATA, even, low, saved_tensors, train, trainer
from tiny import make_model, save_model

VARIANTS = {
    "frontier": {"update": "frontier"},
    "prism": {},
    "drawn weights": {"weight_concentration": 0.5},
    "the paper's settings": {
        "insert_prefix": True,
        "prefix_learning_rate": None,
        "mini_batch_size": 16,
        "lora_dropout": 0.05,
    },
    "shared positive": {"shared_positive": True},
    "no negative": {"update": "branch", "negative_branch": False},
    "individual rollouts": {"individual_rollouts": True},
    "full, bfloat16, KL": {"lora_rank": 0, "dtype": "bfloat16", "beta": 0.01, "num_iterations": 2},
    **{name: {"negative_weighting": name} for name in ("max", "mean", "logavgexp")},
    **{name: {"method": name} for name in ("grpo-sum", "grpo-product", "gdpo")},
}


@pytest.fixture(scope="module")
def learnable(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("learnable"), initializer_range=0.4, num_hidden_layers=1)


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_every_method_learns(learnable, tmp_path, settings):
    rows = train(
        learnable, tmp_path, max_steps=40, num_generations=16, max_completion_length=2, eval_dataset=DATA, **settings
    )
    for name, reward in (("low", low), ("even", even)):
        replies = Policy.from_pretrained(tmp_path).generate(
            list(DATA["prompt"]) * 20, max_new_tokens=2, temperature=1, seed=0
        )
        assert (
            fmean(reward([reply.token_ids for reply in replies]))
            > fmean(r[f"rewards/{name}/mean"] for r in rows[:3]) + 0.1
        )
    assert "eval/rewards/low/mean" in rows[-1] and "eval/rewards/low/mean" not in rows[0]


def test_weights_steer_opposed_rewards(learnable, tmp_path):
    rewards = {"low": low, "high": lambda completion_ids, **_: [1 - score for score in low(completion_ids)]}
    train(
        learnable,
        tmp_path,
        rewards=rewards,
        max_steps=80,
        prompts_per_step=4,
        num_generations=8,
        max_completion_length=1,
        prefix_learning_rate=0.1,
        learning_rate=1e-3,
        default_weight_share=0,
        update="frontier",
    )
    policy, prompts = Policy.from_pretrained(tmp_path), list(DATA["prompt"]) * 20
    shares = [
        fmean(
            low(
                [
                    out.token_ids
                    for out in policy.generate(
                        prompts, {"low": w, "high": 1 - w}, max_new_tokens=1, temperature=1, seed=0
                    )
                ]
            )
        )
        for w in (0, 1)
    ]
    assert shares[1] - shares[0] > 0.5


def test_the_run_folder(base_model, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = trainer(base_model, tmp_path, save_steps=1, report_to=("tensorboard", "wandb"), eval_dataset=DATA)
    run.train()
    last = run.folder.metrics()[-1]
    assert last["branches/negative/kl_to_mixture"] > 0 and run.folder.saved_steps() == [3, 4]
    assert last["time/cpu_s"] > 0
    assert last["time/step_s"] >= sum(last[f"time/{phase}_s"] for phase in ("sample", "score", "update"))
    assert 0 < last["sampler_logprob_gap"] < 1e-4
    assert run.folder.record()["config"]["update"] == "branch"
    logged = [json.loads(line) for line in (tmp_path / "completions.jsonl").read_text().splitlines()][-8:]
    assert fmean(row["rewards"]["low"] for row in logged) == pytest.approx(last["rewards/low/mean"])
    losses = EventAccumulator(str(tmp_path / "prism")).Reload().Scalars("loss")
    assert (len(losses), losses[-1].value) == (4, pytest.approx(last["loss"]))
    assert b"rewards/low/mean" in next(tmp_path.glob("wandb/offline-*/*.wandb")).read_bytes()

    policy, ids = Policy.from_pretrained(tmp_path, dtype="float32"), torch.arange(9)[None]
    standard = PeftModel.from_pretrained(make_model(), tmp_path / "policy")
    torch.testing.assert_close(policy.model(ids).logits, standard(ids).logits, atol=1e-4, rtol=0)
    policy.save_pretrained(tmp_path / "copy/policy")
    assert saved_tensors(tmp_path / "copy") == saved_tensors(tmp_path)


def test_a_moved_base_model_is_named_and_can_be_pointed_to(base_model, tmp_path):
    train(shutil.copytree(base_model, tmp_path / "base"), tmp_path / "run", max_steps=1)
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(PrismError, match=f"base model, {tmp_path}/base, is gone"):
        Policy.from_pretrained(tmp_path / "run")
    assert Policy.from_pretrained(tmp_path / "run", base_model=base_model).adapter


def test_missing_and_constant_rewards_are_counted_and_noticed(base_model, tmp_path, caplog):
    rewards = {
        "low": low,
        "never": lambda prompts, **_: [None] * len(prompts),
        "flat": lambda prompts, **_: [0.35] * len(prompts),
    }
    last = train(base_model, tmp_path, rewards=rewards, max_steps=7, update="branch")[-1]
    assert (last["rewards/never/frac_missing"], last["rewards/never/mean"], last["rewards/flat/frac_zero_std"]) == (
        1,
        None,
        1,
    )
    assert [record.args[0] for record in caplog.records if "no signal" in record.msg] == ["never", "flat"]


def test_all_methods_share_one_warm_start(base_model, tmp_path):
    for method in ("prism", "gdpo"):
        train(
            base_model,
            tmp_path / method,
            method=method,
            warm_start_steps=60,
            warm_start_learning_rate=2e-2,
            max_steps=1,
            learning_rate=1e-6,
        )
    assert saved_tensors(tmp_path / "prism/warm_start") == saved_tensors(tmp_path / "gdpo/warm_start")
    moved = shutil.move(tmp_path / "prism/policy", tmp_path / "moved")
    shutil.rmtree(tmp_path / "prism")
    assert [(out.text, out.finish_reason) for out in Policy.from_pretrained(moved).generate(["bb"])] == [("ok", "stop")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": DATA.select([])}, "empty"),
        ({"dataset": DATA.rename_column("prompt", "question")}, "no column 'prompt'.*question"),
        ({"dataset": Dataset.from_dict({"prompt": ["a", None]})}, "row 1 .* empty prompt"),
        ({"max_prompt_length": 9}, r"1 of 5 prompts are over the limit of 9 tokens \(row 3 has 10\)"),
        ({"max_completion_length": 503}, "over the limit of 9"),
        ({"max_completion_length": 512}, "no room for a prompt"),
        ({"eval_dataset": DATA.remove_columns("prompt")}, "no column 'prompt'"),
        ({"reward_weights": {"low": 1}}, "leave out 'even'"),
        ({"method": "grpo-product", "rewards": {"raw": lambda **_: []}}, "range of reward 'raw'"),
        ({"warm_start_steps": 1, "warm_start_column": "answer"}, "column 'answer'"),
        ({"distributed": "zero2"}, "torchrun"),
        ({"num_generations": 1}, "2 or more"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(base_model, tmp_path, options, message):
    model = shutil.copytree(base_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(PrismError, match=message):
        trainer(model, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_overlong_prompts_can_be_dropped_and_ids_are_the_decoders(base_model, tmp_path, caplog):
    prompts = trainer(base_model, tmp_path, max_prompt_length=9, overlong_prompts="drop").prompts
    assert prompts.numbers == [0, 1, 2, 4] and "1 of 5 prompts" in caplog.text
    assert (
        prompts.ids(2)
        == Policy.from_base(base_model)
        .requests(["ccc"], TrainConfig(output_dir="x", max_completion_length=4).sampling)[0]
        .prompt_ids
    )
    epochs = [prompts.for_step(step, 4, seed=0) for step in (1, 2, 3)]
    assert all(sorted(epoch) == prompts.numbers for epoch in epochs) and len(set(map(tuple, epochs))) > 1


def test_several_iterations_are_clipped_against_the_weights_that_sampled(base_model, tmp_path):
    once, twice = (
        train(base_model, tmp_path / str(n), max_steps=1, update="frontier", num_iterations=n, epsilon=1e-3)[0]
        for n in (1, 2)
    )
    assert once["clip_ratio"] == 0 and twice["clip_ratio"] > 0.2
    assert twice["surprisal"] == pytest.approx(once["surprisal"])


def test_evaluation_scores_each_reward_at_its_own_end(learnable, tmp_path, capsys):
    rewards = {"low": low, "high": lambda completion_ids, **_: [1 - score for score in low(completion_ids)]}
    held_out = Dataset.from_dict({"prompt": list(DATA["prompt"]) * 20})
    settings = {"max_steps": 40, "num_generations": 16, "max_completion_length": 1, "prefix_learning_rate": 0.1}
    last = train(
        learnable, tmp_path, rewards=rewards, eval_dataset=held_out, learning_rate=1e-4, progress=True, **settings
    )[-1]
    printed = capsys.readouterr().err
    for name in rewards:
        gain = last[f"eval/steering/{name}/gain"]
        assert (
            gain == pytest.approx(last[f"eval/steering/{name}/mean"] - last[f"eval/rewards/{name}/mean"]) and gain > 0
        )
        assert f"{name} {last[f'rewards/{name}/mean']:.3f} (steered {gain:+.3f})" in printed


def test_a_run_says_when_a_reward_falls_even_across_a_resume(base_model, tmp_path, caplog):
    def falling(trainer_state, **columns):
        return [score - (trainer_state.global_step >= 12) for score in low(**columns)]

    for steps in (12, 24):
        rows = train(
            base_model, tmp_path, rewards={"falls": falling, "even": even}, max_steps=steps, learning_rate=1e-5
        )
    (notice,) = [record.getMessage() for record in caplog.records if "has fallen" in record.msg]
    assert "'falls'" in notice and "update: frontier" in notice
    assert rows[0]["rewards/even/mean_at_default"] == pytest.approx(rows[0]["rewards/even/mean"])


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 0}, {"method": "blend"}, {"lora_rank": 0, "dtype": "bfloat16"}])
def test_a_run_has_one_engine_whose_weights_stay_where_they_are(base_model, tmp_path, settings):
    """CUDA graphs read fixed addresses."""
    seen, runs_now = set(), []

    def notes(completion_ids, **_):
        engine = runs_now[0].sampler._engine
        seen.add(
            (engine, engine.runner._passes.pool.data_ptr(), *(p.data_ptr() for p in engine.policy.model.parameters()))
        )
        return low(completion_ids)

    held_out = Dataset.from_dict({"prompt": ["longer than any that is trained on"]})
    run = trainer(base_model, tmp_path, {"low": notes, "even": even}, eval_dataset=held_out, eval_steps=2, **settings)
    runs_now.append(run)
    run.train()
    gaps = [row["sampler_logprob_gap"] for row in run.folder.metrics()]
    assert len(seen) == 1 and max(gaps) < (0.1 if "dtype" in settings else 1e-4)
