"""A cell's name changes with whatever its result depends on, and with nothing else."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import prism_core
from prism_bench.benchmark import plan
from prism_bench.cli import main
from prism_bench.harness.code import own_code
from prism_bench.harness.inputs import Inputs
from prism_bench.harness.profile import PACKAGE, Profile
from prism_bench.harness.store import Store, with_needs
from tiny import save_classifier, save_model

REWARD = """from helper import SCALE

def size(completion_ids, words, **_):
  return [SCALE * len(ids) for ids in completion_ids]
"""
FILES = {
    "reward.py": REWARD,
    "helper.py": "SCALE = 1\n",
    "words.txt": "a",
    "own_package/__init__.py": "",
    "own_package/monitor.py": "from . import inner\n\ndef watch(completions, **_):\n  return [0] * len(completions)\n",
    "own_package/inner.py": "LIMIT = 1\n",
    "measure.py": "def measure(row, text, rewards):\n  return {'Avg': rewards['size']}\n",
    "template.jinja": "{% for m in messages %}{{ m.content }}{% endfor %}:",
    "train.jsonl": '{"prompt": "a"}\n{"prompt": "b"}\n',
    "test.jsonl": '{"prompt": "c"}\n',
}
RECIPE = {
    "model": "./model",
    "dataset": "train.jsonl",
    "rewards": {"size": {"use": "reward.py:size", "words": "words.txt"}, "judge": "./judge"},
    "monitors": {"watch": "own_package.monitor:watch"},
    "chat_template": "template.jinja",
    "max_steps": 1,
    "prompts_per_step": 1,
    "max_completion_length": 2,
}
TASK = {
    "title": "t",
    "recipes": ["r.yaml"],
    "measure": "measure.py:measure",
    "tests": {"own": {"dataset": "test.jsonl"}},
}
PROFILE = {"about": "", "tables": ["t"], "methods": ["base", "gdpo"], "seeds": [0], "tasks": {"t": TASK}}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("own_package").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    save_model("model")
    save_classifier("judge")
    Path("r.yaml").write_text(yaml.safe_dump(RECIPE))


def names(**settings):
    profile = Profile.model_validate(PROFILE | {"tasks": {"t": TASK | {"settings": settings}}})
    return {cell.label: cell.name for cell in with_needs(plan(profile, Store(Path("out")), None).cells)}


BASE, RUN, SCORED = "t base seed 0, evaluation", "t gdpo seed 0", "t gdpo seed 0, evaluation"


def stale_after(change):
    before = names()
    change()
    return {label for label, name in names().items() if name != before[label]}


@pytest.mark.parametrize(
    ("file", "added", "expected"),
    [
        ("reward.py", "OTHER = 2", {BASE, RUN, SCORED}),
        ("helper.py", "SCALE = 2", {BASE, RUN, SCORED}),
        ("words.txt", "b", {BASE, RUN, SCORED}),
        ("template.jinja", " ", {BASE, RUN, SCORED}),
        ("model/tokenizer_config.json", " ", {BASE, RUN, SCORED}),
        ("judge/model.safetensors", " ", {BASE, RUN, SCORED}),
        ("own_package/inner.py", "LIMIT = 2", {RUN, SCORED}),
        ("train.jsonl", '{"prompt": "d"}', {RUN, SCORED}),
        ("test.jsonl", '{"prompt": "d"}', {BASE, SCORED}),
        ("measure.py", "OTHER = 2", {BASE, SCORED}),
        ("helper.py", "# a comment", set()),
        ("train.jsonl", "\n", set()),
    ],
)
def test_editing_a_file(project, file, added, expected):
    assert stale_after(lambda: Path(file).write_bytes(Path(file).read_bytes() + added.encode())) == expected


def test_other_weights_are_another_model_and_moved_data_is_the_same(project):
    assert stale_after(lambda: save_model("model", initializer_range=0.1)) == {BASE, RUN, SCORED}
    shutil.copy("train.jsonl", "moved.jsonl")
    assert names() == names(dataset="moved.jsonl")


def test_settings_count_as_they_do_for_a_resumed_run(project):
    assert names() == names(save_steps=3, gradient_checkpointing=True)
    assert names() not in (names(epsilon=0.1), names(max_steps=3), names(rewards={"size": "tool_format"}))


def test_a_hub_model_counts_by_its_commit(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, found = tmp_path / "models--some--model", []
    (repository / "refs").mkdir(parents=True)
    for commit in ("a" * 40, "a" * 40, "b" * 40):
        save_model(repository / "snapshots" / commit)
        (repository / "refs/main").write_text(commit)
        found.append([Inputs().model("some/model"), Inputs().reward("some/model")])
    assert found[0] == found[1] and all(old != new for old, new in zip(found[1], found[2], strict=True))
    assert Inputs().model("some/other") != Inputs().model("some/other")  # nothing is served for what cannot be read


@pytest.mark.parametrize(
    ("file", "counts"),
    [
        (Path(prism_core.__file__).with_name("advantages.py"), True),
        (PACKAGE / "evaluation.py", True),
        (PACKAGE / "rivals.py", True),
        (PACKAGE / "miniature/tasks.py", True),
        (PACKAGE / "report/render.py", False),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_our_own_code_counts_unless_it_only_reports(file, counts):
    def edited(path):
        return path.read_bytes() + b"CHANGED = 1\n" * path.samefile(file)

    assert (own_code(edited) != own_code(Path.read_bytes)) == counts


def test_the_code_is_part_of_every_cells_name(project, monkeypatch):
    assert stale_after(lambda: monkeypatch.setattr(Inputs, "own_code", lambda _: "other")) == {BASE, RUN, SCORED}


def test_a_file_that_changes_during_a_run_stops_it_and_leaves_no_result(project, capsys):
    Path("measure.py").write_text(FILES["measure.py"] + "open('test.jsonl', 'a').write('{\"prompt\": \"d\"}')")
    Path("p.yaml").write_text(yaml.safe_dump(PROFILE | {"methods": ["base"]}))
    with pytest.raises(SystemExit) as stop:
        main(["run", "--profile", "p.yaml", "--out", "out"])
    assert "test.jsonl changed while the benchmark ran" in f"{stop.value}{capsys.readouterr().err}"
    assert not list(Path("out/cells").iterdir())


def test_the_base_model_is_prompted_as_the_runs_are(project):
    Path("p.yaml").write_text(yaml.safe_dump(PROFILE))
    Path("r.yaml").write_text(yaml.safe_dump(RECIPE | {"system_prompt": "Be so kind.", "learning_rate": 1e-12}))
    main(["run", "--profile", "p.yaml", "--out", "out"])
    main(["eval", "./model", "--profile", "p.yaml", "--task", "t", "--out", "own"])
    files = [*Path("out/cells").glob("eval-*/completions.jsonl"), Path("own/completions-1.jsonl")]
    assert len(files) == 3 and len({json.loads(file.read_text())["completion"] for file in files}) == 1
