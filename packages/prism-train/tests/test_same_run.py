"""A run folder is ours alone, knows all that shaped it, and carries neither secrets nor the right to run code."""

import argparse
import functools
import json
import shutil
import time
from datetime import datetime
from pathlib import Path

import pytest

from prism_infer import Policy, PrismError
from prism_rewards import RewardModel, bounded, from_verl
from prism_train import distill, evaluate, tune
from prism_train.cli import main
from prism_train.jobs.distill import Distiller
from runs import DATA, low, saved_tensors, train, trainer
from tiny import TEMPLATE, make_tokenizer, save_classifier, save_model

REWARD = """
import re
LIMIT, WORDS, calls = 130, ["a"], 0

def share(ids, cut):
    return sum(token < min(cut, LIMIT) for token in ids) / len(ids) + len(WORDS)

def low(completion_ids, cut=130, api_key=None, **_):
    global calls
    calls += 1
    return [share(ids, cut) for ids in completion_ids]

def unused():
    return 1
"""
RECIPE = """
model: base
dataset: rows.csv
eval_dataset: held_out.csv
output_dir: run
rewards: {a: {use: "r.py:low", cut: 100}, b: tool_length}
max_steps: 1
prompts_per_step: 2
num_generations: 2
max_completion_length: 4
progress: false
"""


@pytest.fixture
def project(base_model, tmp_path, monkeypatch):
    folder = tmp_path / "project"
    shutil.copytree(base_model, folder / "base")
    files = {"r.py": REWARD, "recipe.yaml": RECIPE, "rows.csv": "prompt\na\nb\nc\n", "held_out.csv": "prompt\nd\ne\n"}
    for name, text in files.items():
        (folder / name).write_text(text)
    monkeypatch.chdir(folder)
    return folder


def record(run="run"):
    return json.loads(Path(run, "run.json").read_text())


@pytest.mark.parametrize("name", ["prompts.parquet", "run.json", "metrics.jsonl", "policy/notes.txt", "notes.txt"])
def test_a_folder_with_the_users_files_is_left_as_it_was(base_model, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    before = set(tmp_path.rglob("*"))
    with pytest.raises(PrismError, match=r"is not empty|another program's"):
        train(base_model, tmp_path)
    assert set(tmp_path.rglob("*")) == before and (tmp_path / name).read_text() == '{"mine": 1}'


def test_a_policy_is_not_saved_into_a_run_and_a_run_keeps_what_is_put_beside_its_policy(base_model, tmp_path):
    train(base_model, tmp_path, max_steps=1)
    for folder in (tmp_path, tmp_path / "policy"):
        with pytest.raises(PrismError, match="belongs to a training run"):
            Policy.from_pretrained(tmp_path).save_pretrained(folder)
    (tmp_path / "policy/README.md").write_text("mine")
    train(base_model, tmp_path, max_steps=2)
    assert (tmp_path / "policy/README.md").read_text() == "mine"


@pytest.mark.parametrize(
    ("old", "new", "difference"),
    [
        ("LIMIT, WORDS, calls = 130", "LIMIT, WORDS, calls = 90", "LIMIT was 130 and is now 90"),
        ('["a"]', '["b"]', "WORDS was"),
        ("token < min", "token > min", "code was"),
        ("    global calls", '    """Words."""\n\n    global calls  # and a comment', None),
        ("return 1", "return 2", None),
    ],
)
def test_an_edit_is_noticed_if_it_changes_the_reward(base_model, tmp_path, old, new, difference):
    for name, text in (("one.py", REWARD), ("two.py", REWARD.replace(old, new))):
        (tmp_path / name).write_text(text)
    train(base_model, tmp_path / "run", rewards={"a": f"{tmp_path}/one.py:low"}, max_steps=1)
    again = functools.partial(train, base_model, tmp_path / "run", rewards={"a": f"{tmp_path}/two.py:low"}, max_steps=2)
    if difference:
        with pytest.raises(PrismError, match=f"in reward 'a', {difference}"):
            again()
    assert len(again(allow_changed_rewards=bool(difference))) == 2
    (earlier,) = record(tmp_path / "run")["earlier"]
    assert (earlier["until_step"], earlier["rewards"]["a"]) == (1, f"{tmp_path}/one.py:low")


class Judge:
    def __init__(self, cut):
        self.cut, self.calls, self.cache = cut, 0, {}

    def __call__(self, completion_ids, **_):
        self.calls += 1
        self.cache[self.calls] = 1
        return [ids[0] < self.cut for ids in completion_ids]


def closing_over(cut):
    return lambda completion_ids, **_: [ids[0] < cut for ids in completion_ids]


def reading_flags(cut):
    flags = argparse.Namespace(cut=cut, unread=time.time())
    return lambda completion_ids, **_: [ids[0] < flags.cut for ids in completion_ids]


@pytest.mark.parametrize(
    "make",
    [
        reading_flags,
        Judge,
        closing_over,
        lambda cut: {"use": "tool_length", "max_words": cut},
        lambda cut: bounded((0, cut))(functools.partial(low)),
        lambda cut: from_verl(lambda solution_str, cut, **_: len(solution_str) < cut, cut=cut),
    ],
)
def test_a_rewards_arguments_count_and_what_it_keeps_meanwhile_does_not(base_model, tmp_path, make):
    options, reward = {"dataset": DATA.add_column("ground_truth", ["x"] * 5)}, make(100)
    train(base_model, tmp_path, rewards={"a": reward}, max_steps=1, **options)
    with pytest.raises(PrismError, match="used other code or arguments: in reward 'a'"):
        train(base_model, tmp_path, rewards={"a": make(10)}, max_steps=2, **options)
    for steps, same in ((2, reward), (3, make(100))):
        assert len(train(base_model, tmp_path, rewards={"a": same}, max_steps=steps, **options)) == steps


def test_a_retrained_reward_model_is_another_reward(base_model, tmp_path):
    train(base_model, tmp_path / "run", rewards={"a": save_classifier(tmp_path / "judge")}, max_steps=1)
    judge = RewardModel(str(tmp_path / "judge"), batch_size=1)
    train(base_model, tmp_path / "run", rewards={"a": judge}, max_steps=2)
    judge.model.score.weight.data *= 2
    judge.model.save_pretrained(tmp_path / "judge")
    with pytest.raises(PrismError, match="in reward 'a', weights was"):
        train(base_model, tmp_path / "run", rewards={"a": str(tmp_path / "judge")}, max_steps=3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda base: save_model(base, initializer_range=0.05), "model weights was"),
        (lambda base: save_model(base, rms_norm_eps=0.1), "model config was"),
        (lambda base: make_tokenizer("!" + TEMPLATE).save_pretrained(base), "prompt tokens"),
    ],
)
def test_a_local_model_is_known_by_what_it_holds(tmp_path, change, message):
    train(save_model(tmp_path / "base"), tmp_path / "run", max_steps=1)
    change(tmp_path / "base")
    with pytest.raises(PrismError, match=message):
        train(tmp_path / "base", tmp_path / "run")
    if "weights" in message:
        for options in ({}, {"base_model": tmp_path / "base"}):
            with pytest.raises(PrismError, match="other weights"):
                Policy.from_pretrained(tmp_path / "run", **options)
        assert Policy.from_pretrained(tmp_path / "run", base_model=save_model(tmp_path / "original")).config.step == 1


def test_a_run_keeps_the_date_of_its_first_day(tmp_path):
    base = save_model(tmp_path / "base")
    make_tokenizer("{{ strftime_now('%H:%M:%S.%f') }}" + TEMPLATE).save_pretrained(base)
    first = trainer(base, tmp_path / "run", max_steps=1)
    first.train()
    assert trainer(base, tmp_path / "run").prompts.ids(0) == first.prompts.ids(0)
    fields = record(tmp_path / "run") | {"started": datetime(2020, 1, 1, 1, 2, 3).isoformat()}
    (tmp_path / "run/run.json").write_text(json.dumps(fields))
    assert make_tokenizer().decode(trainer(base, tmp_path / "run").prompts.ids(0)).startswith("01:02:03")


def test_a_decaying_schedule_keeps_its_length(base_model, tmp_path):
    train(base_model, tmp_path, max_steps=2, lr_scheduler_type="cosine")
    with pytest.raises(PrismError, match="length of the cosine schedule, was 2 and is now 4"):
        train(base_model, tmp_path, max_steps=4, lr_scheduler_type="cosine")


def test_a_distillation_keeps_to_one_teacher(base_model, tmp_path, monkeypatch):
    def run(out):
        return distill(tmp_path / "run", tmp_path / out, max_steps=1, prompts_per_step=2, progress=False) | {
            "started": None
        }

    def meanwhile(self, real=Distiller.train):
        student = real(self)
        train(base_model, tmp_path / "run", max_steps=6, prefix_learning_rate=0)
        return student

    train(base_model, tmp_path / "run", max_steps=1, prefix_learning_rate=0)
    quiet = run("quiet")
    with monkeypatch.context() as patch:
        patch.setattr(Distiller, "train", meanwhile)
        assert run("busy") == quiet
    with pytest.raises(PrismError, match="model weights was"):
        run("quiet")


def test_a_moved_project_goes_on(project, tmp_path, monkeypatch):
    main(["recipe.yaml"])
    main(["recipe.yaml", "--output_dir", str(tmp_path / "straight"), "--max_steps", "2"])
    monkeypatch.chdir(project.rename(tmp_path / "moved"))
    assert Policy.from_pretrained("run").config.step == 1
    main(["distill", "run", "--out", "plain", "--max_steps", "1", "--trust-remote-code", "true"])
    main(["recipe.yaml", "--max_steps", "2"])
    assert saved_tensors(Path("run")) == saved_tensors(tmp_path / "straight") and evaluate("run")[0].rewards["a"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"api_key": "made-up"},
        {"api_key": None, "cut": 100, "extra": {"headers": {"X": "made-up"}}},
        {"extra": "https://me:made-up@judge.example/v1"},
        {"extra": ["sk-made-up-0123456789"]},
        {"extra": "Bearer made-up-in-a-variable"},
    ],
)
def test_no_secret_is_written_and_a_new_one_is_the_same_run(project, monkeypatch, arguments):
    monkeypatch.setenv("JUDGE_KEY", "made-up-in-a-variable")
    (project / "r.py").write_text(REWARD.replace("api_key=None", "api_key=None, extra=None"))
    rewards = json.dumps({"a": {"use": "r.py:low", **arguments}, "b": "tool_length"})
    main(["recipe.yaml", "--rewards", rewards])
    main(["recipe.yaml", "--rewards", rewards.replace("made-up", "made-up-in-a-variable-2"), "--max_steps", "2"])
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"made-up" in path.read_bytes()]
    with pytest.raises(SystemExit, match=r"had a secret.*--recipe"):
        main(["eval", "run"])
    main(["eval", "run", "--recipe", "recipe.yaml"])


@pytest.mark.parametrize("job", [evaluate, tune, functools.partial(distill, out="plain", max_steps=1, progress=False)])
def test_code_that_a_run_folder_names_runs_only_if_the_user_named_it_or_says_so(project, job):
    main(["recipe.yaml"])
    Path("run/theirs.py").write_text("open('ran', 'w')\n" + REWARD)
    Path("run/run.json").write_text(Path("run/run.json").read_text().replace("/r.py", "/run/theirs.py"))
    with pytest.raises(PrismError, match="code that you have not trained with here"):
        job("run")
    assert not Path("ran").exists()
    job("run", trust_remote_code=True)
    assert Path("ran").exists()
