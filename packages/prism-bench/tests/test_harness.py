import csv
import json
import re
from collections import Counter
from statistics import fmean

import pytest
import yaml

from prism_bench.benchmark import plan, select
from prism_bench.cli import main
from prism_bench.harness.cells import Cell
from prism_bench.harness.profile import PACKAGE, load_profile
from prism_bench.harness.store import Store, with_needs
from prism_bench.harness.study import Study
from prism_bench.report.sections import build_sections
from prism_rewards import load_reward
from prism_rewards.references import is_model_id
from prism_train import TrainConfig
from prism_train.algorithms.loading import load_algorithm
from prism_train.display.estimates import Estimate
from prism_train.display.tables import Table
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
    study = plan(load_profile("paper"), Store(tmp_path), None)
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
    assert overall == ["Fmt", "Acc/R", "Acc/R+Fmt", "Acc/B", "Learning rate"]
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
    for task in tasks.values():
        task["settings"] = {"max_steps": 2, "prompts_per_step": 2}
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
        "validation_rows": 4,
        "steered_tasks": ["safety"],
    }
    profile |= {"miniature": {"steps": 3, "hidden_size": 16, "layers": 1}, "speed": {"new_tokens": 4, "repeats": 1}}
    out = tmp_path / "out"
    command = ["run", "--profile", write(tmp_path / "p.yaml", profile), "--out", str(out)]

    main([*command, "--methods", "base", "prism"])
    rows, page = results(out), (out / "report.html").read_text()
    assert not {"failed", "not run"} & {row["value"] for row in rows} and page.count("data:image/png") == 5
    assert "65.93*" in page and "<b>" not in page and "<b>" not in (out / "report.md").read_text()
    row = next(row for row in rows if (row["section"], row["row"], row["column"]) == ("'=<b>mine</b>", "PRISM", "size"))
    means = [
        fmean(json.loads(line)["rewards"]["size"] for line in (out / "cells" / cell / "completions.jsonl").open())
        for cell in row["cells"].split()
    ]
    assert (float(row["value"]), row["count"]) == (pytest.approx(fmean(means)), "2")
    capsys.readouterr()
    main([*command, "--methods", "base", "prism"])
    assert capsys.readouterr().out.startswith("0 cells computed")

    with pytest.raises(SystemExit):  # a product needs bounds, which this reward lacks
        main([*command, "--tables", "mine", "--methods", "grpo-product", "gdpo", "--seeds", "0"])
    scores = {row["row"]: row["value"] for row in results(out) if row["column"] == "size"}
    assert scores["GRPO-Product"] == "failed" and float(scores["GDPO"]) > 0
    assert "needs the range of reward" in (out / "report.md").read_text()


def test_tuning_passes_over_a_rate_at_which_a_later_seed_collapses(tmp_path):
    profile, store = select(load_profile("quick"), ["table3"], ["frontier"], [0, 1]), Store(tmp_path)
    profile = profile.model_copy(update={"learning_rate_factors": [1, 2, 4]})
    rate = plan(profile, store, None).recipe("safety", "safety-miniature").config.learning_rate
    scores = {1: [0.5, 0.5], 2: [0.7, 0.7], 4: [0.9, 0.1]}
    for cell in plan(profile, store, None).tuning_cells:
        config = cell.model.spec["config"]
        result = {"metrics": {"Avg": [scores[config["learning_rate"] / rate][config["seed"]], 0]}}
        store.folder(cell).mkdir(parents=True)
        (store.folder(cell) / "result.json").write_text(json.dumps(result))
    configs = [cell.model.spec["config"] for cell in plan(profile, store, None).cells]
    assert {(config["learning_rate"], config["prefix_learning_rate"]) for config in configs} == {(2 * rate, 4e-2)}


def test_a_cell_is_reused_exactly_when_the_trainer_would_call_it_the_same_run(tmp_path):
    def names(**settings):
        profile = select(load_profile("quick"), ["table3"], ["gdpo"], [0])
        tasks = {name: task.model_copy(update={"settings": settings}) for name, task in profile.tasks.items()}
        return [cell.name for cell in plan(profile.model_copy(update={"tasks": tasks}), Store(tmp_path), None).cells]

    assert names() == names(save_steps=3, gradient_checkpointing=True)
    assert names() not in (names(epsilon=0.1), names(max_steps=3), names(rewards={"useful": "tool_format"}))


def test_figures_3_and_5_divide_as_the_paper_does(tmp_path):
    profile, store = select(load_profile("paper"), ["figure3", "figure5"], ["gdpo", "prism"], None), Store(tmp_path)
    for cell in plan(profile, store, None).cells:
        trained, weights = cell.model.spec, cell.spec["options"]["weights"]
        score = 10 * len(trained["rewards"]) * (2 if trained["config"]["method"] == "prism" else 1)
        values = [100 * weight for weight in weights.values()] if weights else [score] * 3
        metrics = {name: [value, 0] for name, value in zip(("Acc/R", "Fmt", "Length"), values, strict=True)}
        store.folder(cell).mkdir(parents=True, exist_ok=True)
        (store.folder(cell) / "result.json").write_text(json.dumps({"metrics": metrics, "n": 9}))
    tax, steering = ({row[0]: row[4:] for row in s.tables[0].rows} for s in build_sections(Study(profile, store)))
    assert (
        tax["GDPO, correctness + format"] == ["0.333"] * 3
        and tax["PRISM, correctness + format + length"] == ["1.000"] * 3
    )
    assert steering["PRISM, 0.55 on format"] == ["0.455", "1.000", "0.455"]


def test_evaluations_are_spread_over_the_gpus(base_model, tmp_path):
    """Each cell is told which one is its own; on this machine they then fall back to the CPU."""
    (tmp_path / "d.jsonl").write_text('{"prompt": "a"}')
    (tmp_path / "r.py").write_text("import os\ndef gpu(**_):\n  return [int(os.environ['CUDA_VISIBLE_DEVICES'])]")
    spec = {"data": {"dataset": f"{tmp_path}/d.jsonl", "prompt_column": "prompt", "args": {}}, "options": {}}
    spec |= {"rewards": {"gpu": f"{tmp_path}/r.py:gpu"}, "measure": "prism_bench.evaluation:mean_reward"}
    spec |= {"dtype": "float32", "use_cpu": True}
    cells = [Cell("eval", "", spec | {"sampling": {"max_new_tokens": n}}, base_model) for n in (1, 2)]
    store = Store(tmp_path)
    store.run(cells, workers=1, gpus=["5", "7"])
    assert [store.result(cell)["metrics"]["gpu"][0] for cell in cells] == [5, 7]


def test_intervals_and_escaping():
    assert str(Estimate.of([1, 2, 3], "seeds")) == "2.00 ± 2.48" and str(Estimate.of([0.5], "seeds")) == "0.500"
    assert Table("c", ["a|b"], [["[x](y)\n*"]]).markdown().splitlines()[2::2] == [r"| a\|b |", r"| \[x\](y) \* |"]
