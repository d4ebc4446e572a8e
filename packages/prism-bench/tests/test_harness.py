import csv
import json
import re
from collections import Counter
from statistics import fmean

import pytest
import yaml

from prism_bench.benchmark import plan
from prism_bench.cli import main
from prism_bench.harness.cells import Cell
from prism_bench.harness.profile import PACKAGE, load_profile
from prism_bench.harness.store import Store, with_needs
from prism_rewards import load_reward
from prism_rewards.references import is_model_id
from prism_train import TrainConfig
from prism_train.algorithms.loading import load_algorithm
from prism_train.run.folder import RunFolder
from prism_train.settings.recipe import read_recipe
from tiny import save_classifier, save_model
from upstream import write_data


def write(path, fields):
    path.write_text(yaml.safe_dump(fields, sort_keys=False))
    return str(path)


def results(out):
    with (out / "results.csv").open() as file:
        return list(csv.DictReader(file))


def test_every_paper_cell_and_recipe_is_valid(tmp_path):
    study = plan(load_profile("paper"), Store(tmp_path), write_data(tmp_path / "data"))
    cells = [cell for cell in with_needs(study.tuning_cells + study.cells) if cell.kind == "train"]
    runs = Counter((cell.label.split()[0], len(cell.spec["rewards"])) for cell in cells)
    assert runs == {("science", 2): 12, ("safety", 2): 4, ("tools", 1): 4, ("tools", 2): 4 + 6, ("tools", 3): 4}
    for cell in cells:
        config = TrainConfig(**cell.spec["config"])
        uses = {name: spec if isinstance(spec, dict) else {"use": spec} for name, spec in cell.spec["rewards"].items()}
        stand_in = {"use": "tool_format", "bounds": "sigmoid"}
        load_algorithm(config).setup(
            config, {name: load_reward(stand_in if is_model_id(spec["use"]) else spec) for name, spec in uses.items()}
        )
        assert config.distributed == "zero2" and config.prompts_per_step % 8 == 0
    assert all(read_recipe(path).rewards for path in (PACKAGE / "recipes").glob("*.yaml"))


def test_each_paper_task_runs_a_step_under_deepspeed_with_stand_ins(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, judge = save_model(tmp_path / "model", max_position_embeddings=2048), save_classifier(tmp_path / "judge")
    small = {"model": model, "max_steps": 1, "prompts_per_step": 2, "max_completion_length": 4, "dtype": "float32"}
    profile = load_profile("paper").model_dump()
    profile |= {
        "seeds": [0],
        "learning_rate_factors": [1],
        "methods": ["prism"],
        "tables": ["table1", "table2", "table3"],
    }
    profile["launcher"] = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    for task in profile["tasks"].values():
        task |= {"settings": dict(small), "recipes": task["recipes"][:1]}
    profile["tasks"]["tools"]["settings"] |= {"prompts_per_step": 4, "mini_batch_size": 8}
    profile["tasks"]["safety"]["settings"]["rewards"] = {"useful": judge, "harmless": judge}
    flags = ["--profile", write(tmp_path / "p.yaml", profile), "--data", str(write_data(tmp_path / "data"))]
    main(["run", *flags, "--out", f"{tmp_path}/out", "--dry-run"])
    printed = capsys.readouterr().out
    assert "3 train cells, 8 eval cells" in printed and not (tmp_path / "out").exists()
    assert "Training runs left: 3." in printed and f"at most {(2 + 4 + 2) * 4 * 4} in training" in printed
    main(["run", *flags, "--out", f"{tmp_path}/out"])
    assert {row["column"] for row in results(tmp_path / "out") if row["count"]} >= {
        "Joint",
        "Acc/B",
        "Harmless",
        "Refusal %",
    }
    overall = [
        row["column"] for row in results(tmp_path / "out") if "Table 2" in row["section"] and "overall" in row["table"]
    ]
    assert overall == ["Fmt", "Acc/R", "Acc/R+Fmt", "Acc/B", "Reward − PRISM's", "Rollouts", "CPU s", "Learning rate"]
    runs = list(tmp_path.glob("out/cells/train-*/run"))
    assert [RunFolder(run).record()["identity"]["rank count"] for run in runs] == [2, 2, 2]
    assert not any((run / "checkpoints").exists() for run in runs)
    kept = sum((run / "policy/adapter_model.safetensors").stat().st_size for run in runs)
    assert float(re.search(r"about (\S+) GB is kept", printed)[1]) == pytest.approx(kept / 1e9, rel=0.05)
    assert not any(b"confidential" in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())

    main(["eval", model, "--task", "science", *flags, "--out", f"{tmp_path}/eval", "--sets", "GPQA", "--limit", "5"])
    assert json.loads((tmp_path / "eval/results.json").read_text())["sets"]["GPQA"]["n"] == 5
    assert len((tmp_path / "eval/completions-1.jsonl").read_text().splitlines()) == 5

    (tmp_path / "data/gpqa/gpqa_main.csv").write_text("Question\nq")
    with pytest.raises(SystemExit):
        main(["run", *flags, "--out", f"{tmp_path}/out", "--dry-run"])
    assert "MISSING  prism_bench.tasks:gpqa" in capsys.readouterr().out


def test_a_whole_report_with_a_users_task_a_failure_and_a_rerun(tmp_path, capsys):
    tasks = load_profile("quick").model_dump()["tasks"]
    for name, task in tasks.items():
        task |= {"settings": {"max_steps": 2, "prompts_per_step": 2}, "seeds": None, "tuned": name == "science"}
        task["tests"] = {name: test | {"args": {"split": "test", "limit": 6}} for name, test in task["tests"].items()}
    (tmp_path / "r.py").write_text("def size(completion_ids, **_):\n  return [len(ids) for ids in completion_ids]")
    (tmp_path / "d.jsonl").write_text('{"prompt": " w1"}\n' * 8)
    recipe = {
        "model": "miniature",
        "dataset": f"{tmp_path}/d.jsonl",
        "rewards": {"size": f"{tmp_path}/r.py:size"},
        "max_completion_length": 4,
    }
    tasks["mine"] = {
        "title": "=<b>mine</b>",
        "recipes": [write(tmp_path / "r.yaml", recipe)],
        "settings": {"max_steps": 1},
        "seeds": [0, 1],
    }
    tasks["mine"]["tests"] = {"own": {"dataset": f"{tmp_path}/d.jsonl"}}
    profile = {
        "extends": "quick",
        "tasks": tasks,
        "seeds": [0],
        "learning_rate_factors": [1, 2],
        "tuning_seeds": [9],
        "validation_rows": 4,
        "calibration": {"budget": 12, "max_strength": 1.5},
        "steered_tasks": ["safety"],
    }
    profile |= {"miniature": {"steps": 3, "hidden_size": 16, "layers": 1}, "speed": {"new_tokens": 4, "repeats": 1}}
    out = tmp_path / "out"
    command = ["run", "--profile", write(tmp_path / "p.yaml", profile), "--out", str(out)]
    methods = ["base", "prism", "prism-calibrated", "soups", "mod"]

    main([*command, "--methods", *methods])
    rows, page = results(out), (out / "report.html").read_text()
    assert not {"failed", "not run"} & {row["value"] for row in rows} and page.count("data:image/png") == 4
    assert "65.93*" in page and "<b>" not in page and "<b>" not in (out / "report.md").read_text()
    row = next(row for row in rows if (row["section"], row["row"], row["column"]) == ("'=<b>mine</b>", "PRISM", "size"))
    means = [
        fmean(json.loads(line)["rewards"]["size"] for line in (out / "cells" / cell / "completions.jsonl").open())
        for cell in row["cells"].split()
    ]
    assert (float(row["value"]), row["count"]) == (pytest.approx(fmean(means)), "2")
    paid = {row["row"]: row["value"] for row in rows if "Steering" in row["section"] and row["column"] == "Rollouts"}
    assert paid.pop("Calibrated PRISM") in ("24", "28")  # four more at equal weights, and at one end or both
    assert paid == {"Base model": "", "PRISM": "16", "Rewarded Soups": "32", "MOD": "32"}
    assert page.count("</table></div><p>") == page.count("<div><table>") and "</div><p></p>" not in page
    capsys.readouterr()
    main([*command, "--methods", *methods])
    assert capsys.readouterr().out.startswith("0 cells computed")

    with pytest.raises(SystemExit):  # a product needs bounds, which this reward lacks
        main([*command, "--tables", "mine", "--methods", "grpo-product", "gdpo", "--seeds", "0"])
    scores = {row["row"]: row["value"] for row in results(out) if row["column"] == "size"}
    assert scores["GRPO-Product"] == "failed" and float(scores["GDPO"]) > 0
    assert "needs the range of reward" in (out / "report.md").read_text()


def test_evaluations_are_spread_over_the_gpus(base_model, tmp_path):
    """Each cell is told which one is its own; on this machine they then fall back to the CPU."""
    (tmp_path / "d.jsonl").write_text('{"prompt": "a"}')
    (tmp_path / "r.py").write_text("import os\ndef gpu(**_):\n  return [int(os.environ['CUDA_VISIBLE_DEVICES'])]")
    spec = {"data": {"dataset": f"{tmp_path}/d.jsonl", "prompt_column": "prompt", "args": {}}, "options": {}}
    spec |= {"rewards": {"gpu": f"{tmp_path}/r.py:gpu"}, "measure": "prism_bench.evaluation:mean_reward"}
    spec |= {"loading": {"dtype": "float32", "device": "cpu"}, "max_batch_size": 1, "prompting": None}
    cells = [Cell("eval", "", spec | {"sampling": {"max_new_tokens": n}}, base_model) for n in (1, 2)]
    store = Store(tmp_path)
    store.run(cells, workers=1, gpus=["5", "7"])
    assert [store.result(cell)["metrics"]["gpu"][0] for cell in cells] == [5, 7]
