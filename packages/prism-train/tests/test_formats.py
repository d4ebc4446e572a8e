"""The `format-N/` folders are frozen, never regenerated: every later release must open them."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from prism_infer import Policy, PrismError
from prism_infer.engine import sampler
from prism_infer.policy.storage import save_strength
from prism_train import evaluate, load_table
from prism_train.run.folder import RunFolder
from prism_train.run.saved import SavedRun
from runs import DATA, even, low, train
from tiny import TOOLS


@pytest.fixture(autouse=True)
def the_frozen_runs_noise(monkeypatch):
    """They drew from a torch generator per row. With that noise a new run repeats their steps, and can be compared."""

    def sample(probabilities, rows):
        for row in rows:
            vars(row).setdefault("generator", torch.Generator().manual_seed(row.seed))
        uniform = [torch.empty(probabilities.shape[1]).uniform_(1e-20, 1, generator=row.generator) for row in rows]
        return (probabilities / -torch.stack(uniform).log()).argmax(1)

    monkeypatch.setattr(sampler, "_sample", sample)


def thaw(version, folder):
    shutil.copytree(Path(__file__).with_name("format-1") / "base", folder / "base")
    shutil.copytree(Path(__file__).with_name(f"format-{version}"), folder, dirs_exist_ok=True)
    for file in folder.rglob("*.json"):
        file.write_text(file.read_text().replace("/FIXTURE", str(folder)))
    return folder / "run"


def reply(run, weights):
    return str(Policy.from_pretrained(run, dtype="float32").generate(["hi"], weights, max_new_tokens=8)[0].token_ids)


def test_a_format_1_run_opens_and_resumes_with_the_update_that_it_recorded(tmp_path):
    run = thaw(1, tmp_path)
    assert reply(run, "mine") == (tmp_path / "expected.txt").read_text()
    with pytest.raises(PrismError, match="update was 'frontier' and is now 'branch'"):
        train(tmp_path / "base", run, max_steps=3, lora_rank=2, update="branch")
    resumed = train(tmp_path / "base", run, max_steps=4, lora_rank=2)
    straight = train(tmp_path / "base", tmp_path / "straight", max_steps=4, lora_rank=2, update="frontier")
    assert [row["grad_norm"] for row in resumed] == pytest.approx([row["grad_norm"] for row in straight], abs=1e-5)
    assert RunFolder(run).record()["config"]["update"] == "frontier"


def test_a_format_1_preset_decodes_the_same_after_the_policy_is_calibrated(tmp_path):
    run = thaw(1, tmp_path)
    save_strength(run, 5)
    assert json.loads((run / "policy/prism_config.json").read_text())["format_version"] == 4
    assert reply(run, "mine") == (tmp_path / "expected.txt").read_text()


def test_a_branch_run_from_before_the_papers_formulas_says_so_and_still_opens(tmp_path):
    run = thaw(1, tmp_path)
    record = (run / "run.json").read_text().replace('"frontier"', '"branch"')
    (run / "run.json").write_text(record)
    with pytest.raises(PrismError, match="formulas have changed"):
        train(tmp_path / "base", run, max_steps=3, lora_rank=2, update="branch", weight_concentration=0.5)
    assert (run / "run.json").read_text() == record and evaluate(run, dataset=DATA)[0].rewards["low"].count == 5


def test_a_warm_start_does_not_depend_on_the_update_that_was_the_default(base_model, tmp_path):
    train(base_model, tmp_path, warm_start_steps=1, max_steps=1, update="frontier")
    record = RunFolder(tmp_path / "warm_start").record()
    record["config"] |= {"update": "frontier", "weight_concentration": 0.5}
    (tmp_path / "warm_start/run.json").write_text(json.dumps(record))
    assert len(train(base_model, tmp_path, warm_start_steps=1, max_steps=2)) == 2


def test_a_run_with_a_format_2_policy_opens_and_resumes(tmp_path, caplog):
    run = thaw(2, tmp_path)
    assert [reply(run, "mine"), reply(run, {"low": 0, "even": 1})] == (
        tmp_path / "expected.txt"
    ).read_text().splitlines()
    settings = {"lora_rank": 2, "insert_prefix": True, "mini_batch_size": 4, "lora_dropout": 0.1}
    settings |= {"prefix_learning_rate": 0.3, "max_steps": 4}
    resumed, straight = (train(tmp_path / "base", folder, **settings) for folder in (run, tmp_path / "straight"))
    assert [row["grad_norm"] for row in resumed] == pytest.approx([row["grad_norm"] for row in straight], abs=1e-5)
    config = Policy.from_pretrained(run).config
    assert (config.strength, config.presets["mine"].strength) == (1, 2) and "strength of 3 is back at 1" in caplog.text


def test_a_format_1_run_is_migrated_without_its_secret_and_still_knows_its_rewards(tmp_path):
    run, settings = thaw(1, tmp_path), {"max_steps": 3, "lora_rank": 2}
    record = json.loads((run / "run.json").read_text())
    record["rewards"]["low"] = {"use": "runs:low", "api_key": "made-up"}
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(PrismError, match="reward 'low' was"):
        train(tmp_path / "base", run, **settings)
    train(tmp_path / "base", run, allow_changed_rewards=True, **settings)
    record = RunFolder(run).record()
    assert (record["format_version"], record["earlier"][0]["rewards"]["low"]["api_key"]) == (2, "<withheld>")


def test_a_format_1_run_resumes_after_a_move_and_on_values_that_its_reader_changed(tmp_path):
    run, settings = thaw(1, tmp_path / "here"), {"max_steps": 3, "lora_rank": 2}
    tools = [TOOLS] * 5  # which did not reach the template then
    DATA.add_column("gold", [7] * 5).add_column("tools", tools).to_parquet(run / "prompts.parquet")
    moved = (tmp_path / "here").rename(tmp_path / "there")
    with pytest.raises(PrismError, match="is gone; say where"):
        Policy.from_pretrained(moved / "run")
    changed, same = (DATA.add_column("gold", [gold] * 5).add_column("tools", tools) for gold in ("008", "007"))
    with pytest.raises(PrismError, match="data fingerprint was"):
        train(moved / "base", moved / "run", dataset=changed, **settings)
    resumed = train(moved / "base", moved / "run", dataset=same, **settings)
    straight = train(moved / "base", tmp_path / "straight", update="frontier", **settings)
    assert resumed[-1]["grad_norm"] == pytest.approx(straight[-1]["grad_norm"], abs=1e-5)
    assert len(train(moved / "base", moved / "run", dataset=same, **settings | {"max_steps": 4})) == 4


def test_a_format_2_run_with_a_format_3_policy_opens_and_resumes(tmp_path):
    run, rows = thaw(3, tmp_path), load_table(tmp_path / "rows.jsonl")
    assert reply(run, "mine") == (tmp_path / "expected.txt").read_text()
    assert [row["gold"] for row in SavedRun(run).prompts()] == ["007", 2**70, {"a": 1}, 1e-12, None]
    rewards = {"low": low, "even": even, "length": {"use": "tool_length", "max_words": 9}}
    settings = {"rewards": rewards, "dataset": rows, "lora_rank": 2, "update": "frontier"}
    settings["allow_changed_rewards"] = sys.version_info[:2] != (3, 11)  # which compiled the frozen run's rewards
    resumed, straight = (train(tmp_path / "base", folder, **settings) for folder in (run, tmp_path / "straight"))
    assert [row["grad_norm"] for row in resumed] == pytest.approx([row["grad_norm"] for row in straight], abs=1e-5)
    assert Policy.from_pretrained(run).config.presets["mine"].confirmed_at_step == 2


def test_a_format_4_blend_opens_and_resumes(tmp_path):
    run = thaw(4, tmp_path)
    replies = [reply(run, "mine"), reply(run, {"low": 0, "even": 1})]
    assert replies == (tmp_path / "expected.txt").read_text().splitlines() and len(set(replies)) == 2
    rewards = {"low": low, "length": {"use": "tool_length", "max_words": 9}, "even": even}
    settings = {"rewards": rewards, "lora_rank": 2, "method": "blend", "always_on": ["length"], "blend_rank": 1}
    settings |= {"blend_learning_rate": 0.1, "allow_changed_rewards": sys.version_info[:2] != (3, 11)}
    resumed, straight = (train(tmp_path / "base", folder, **settings) for folder in (run, tmp_path / "straight"))
    assert [row["grad_norm"] for row in resumed] == pytest.approx([row["grad_norm"] for row in straight], abs=1e-5)
