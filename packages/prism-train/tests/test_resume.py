import itertools
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time

import pytest
from filelock import FileLock

from prism_infer import Preset, PrismError
from prism_infer.policy.storage import read_config, save_preset
from prism_rewards import RewardError
from prism_train import Trainer
from prism_train.algorithms.frontier import Frontier
from prism_train.learner.learner import Learner
from prism_train.run.folder import RunFolder
from runs import DATA, even, low, saved_tensors, train


def start(model, folder, **options):
    """Train in a fresh process, forked from one that has done the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["prism_train", "transformers.models.llama.modeling_llama"])
    process = context.Process(target=train, args=(model, folder), kwargs=options, daemon=True)
    process.start()
    return process


def assert_same_run(model, folder, straight, **options):
    assert train(model, folder, **options) == train(model, straight, **options)
    assert saved_tensors(folder) == saved_tensors(straight)
    assert (folder / "completions.jsonl").read_bytes() == (straight / "completions.jsonl").read_bytes()


@pytest.mark.parametrize(
    "settings", [{"update": "frontier"}, {"lora_rank": 0, "update": "branch", "beta": 0.1, "dtype": "bfloat16"}]
)
def test_three_short_runs_equal_one_long_one(base_model, tmp_path, settings):
    for steps in (2, 4, 6):
        process = start(base_model, tmp_path / "parts", max_steps=steps, **settings)
        process.join()
        assert process.exitcode == 0
    assert_same_run(base_model, tmp_path / "parts", tmp_path / "straight", max_steps=6, **settings)


def test_kill_9_at_twenty_moments(base_model, tmp_path):
    folder, rng, options, in_save = (
        RunFolder(tmp_path / "killed"),
        random.Random(0),
        {"max_steps": 150, "save_steps": 2},
        0,
    )
    log, publishing = folder.path / "metrics.jsonl", folder.path / ".policy"
    for attempt in range(20):
        size = log.stat().st_size if log.exists() else 0
        process = start(base_model, folder.path, **options)
        trigger = [None, folder.partial, None, publishing][attempt % 4]
        while not (log.exists() and log.stat().st_size > size and (trigger is None or trigger.exists())):
            assert process.is_alive()
            time.sleep(0.0002)
        time.sleep(rng.uniform(0, 0.002 if trigger else 0.08))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        in_save += folder.partial.exists() or publishing.exists()
    print("kills during a save:", in_save)
    assert in_save >= 3
    assert_same_run(base_model, folder.path, tmp_path / "straight", **options)
    assert [row["step"] for row in folder.metrics()] == list(range(1, 151))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
@pytest.mark.parametrize("phase", ["score", "update"])
def test_a_signal_saves_a_checkpoint(base_model, tmp_path, monkeypatch, number, phase):
    def signalling(trainer_state, **columns):
        if phase == "score" and trainer_state.global_step == 2:
            os.kill(os.getpid(), number)
        return low(**columns)

    def update(self, rollouts, step, real=Learner.update):
        if phase == "update" and step == 2:
            os.kill(os.getpid(), number)
        return real(self, rollouts, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="Stopped after step 2"):
        patch.setattr(Learner, "update", update)
        train(base_model, tmp_path / "run", rewards={"low": signalling, "even": even})
    assert RunFolder(tmp_path / "run").saved_steps() == [2]
    assert_same_run(base_model, tmp_path / "run", tmp_path / "straight", allow_changed_rewards=True)


def test_a_failing_reward_loses_no_step(base_model, tmp_path):
    def fragile(prompts, trainer_state, **columns):
        assert trainer_state.global_step < 3 or prompts[0] != "bb"
        return low(**columns)

    with pytest.raises(RewardError, match="reward 'low' failed on row 1: AssertionError"):
        train(base_model, tmp_path / "run", rewards={"low": fragile, "even": even}, prompts_per_step=1, max_steps=10)
    assert RunFolder(tmp_path / "run").saved_steps()[0] >= 3
    assert_same_run(
        base_model,
        tmp_path / "run",
        tmp_path / "straight",
        prompts_per_step=1,
        max_steps=10,
        allow_changed_rewards=True,
    )


@pytest.mark.parametrize(
    ("owner", "method", "call", "settings"),
    [
        (Trainer, "evaluate", 2, {"eval_steps": 1, "eval_dataset": DATA}),
        (Frontier, "advantages", 3, {}),
        (Learner, "update", 3, {}),
        (Learner, "update", 6, {"mini_batch_size": 4}),
    ],
)
def test_whatever_fails_the_last_finished_step_is_saved(
    base_model, tmp_path, monkeypatch, owner, method, call, settings
):
    real, calls = getattr(owner, method), itertools.count(1)

    def failing(*arguments):
        if next(calls) < call:
            return real(*arguments)
        if owner is Frontier:
            real(*arguments)  # which moves its state on
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(owner, method, failing)
        train(base_model, tmp_path / "run", update="frontier", **settings)
    assert RunFolder(tmp_path / "run").saved_steps() == [2]
    for folder in ("run", "straight"):
        assert len(train(base_model, tmp_path / folder, update="frontier", **settings)) == 4
    assert saved_tensors(tmp_path / "run") == saved_tensors(tmp_path / "straight")


def test_the_checkpoint_is_whole_before_the_evaluation_starts(base_model, tmp_path):
    seen = []

    def looks(prompts, **columns):
        seen.append((len(prompts), RunFolder(tmp_path).saved_steps()))
        return low(**columns)

    metrics = train(base_model, tmp_path, rewards={"low": looks}, eval_dataset=DATA, max_steps=1)
    assert seen == [(8, []), (5, [1])] and [row["eval/rewards/low/mean"] > 0 for row in metrics] == [True]


def test_a_failed_write_leaves_the_previous_checkpoint_whole(base_model, tmp_path):
    train(base_model, tmp_path / "run", max_steps=2, save_total_limit=1)
    before, limits = saved_tensors(tmp_path / "run"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(PrismError, match="cannot save step 4"):
            train(base_model, tmp_path / "run", save_total_limit=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_tensors(tmp_path / "run") == before and os.listdir(tmp_path / "run/checkpoints") == ["step-000002"]
    assert_same_run(base_model, tmp_path / "run", tmp_path / "straight")


def test_another_run_is_refused_and_presets_survive(base_model, tmp_path):
    train(base_model, tmp_path, max_steps=2)
    save_preset(tmp_path, "mine", Preset(weights={"low": 1, "even": 0}, gamma=0))
    for options, message in [
        ({"learning_rate": 0.5}, "learning_rate was 0.01 and is now 0.5"),
        ({"rewards": {"low": low}}, "reward names was"),
        ({"dataset": DATA.select([1, 0, 2, 3, 4])}, "data fingerprint was"),
        ({"max_steps": 1}, "is at step 2"),
    ]:
        with pytest.raises(PrismError, match=message):
            train(base_model, tmp_path, **options)
    with FileLock(tmp_path / ".lock"), pytest.raises(PrismError, match="another process"):
        train(base_model, tmp_path)
    assert len(train(base_model, tmp_path)) == 4 and "mine" in read_config(tmp_path / "policy").presets
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(PrismError, match="no checkpoint to resume from"):
        train(base_model, tmp_path)
