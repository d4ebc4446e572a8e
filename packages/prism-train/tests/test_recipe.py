import json
from typing import get_args, get_type_hints

import pytest
from datasets import Dataset

from prism_core import NegativeWeighting
from prism_infer import PrismError
from prism_train import TrainConfig, load_table
from prism_train.cli import main
from prism_train.run.folder import RunFolder
from prism_train.settings.recipe import read_recipe

RECIPE = """model: m
dataset: d.jsonl
output_dir: out
rewards:
  zeta: tool_format
  alpha: {use: tool_length, max_words: 9}
"""
ROWS = [{"question": text, "gold": "x"} for text in ("None", "007", 'é, "so"', "2024-01-02")]


def write(path, text, messy=False):
    path.write_bytes(("\n" + text + "\n\n").replace("\n", "\r\n\r\n").encode("utf-8-sig") if messy else text.encode())
    return path


def test_a_messy_recipe_equals_a_clean_one(tmp_path):
    clean = read_recipe(write(tmp_path / "a.yaml", RECIPE + "learning_rate: 0.00001\n"))
    assert read_recipe(write(tmp_path / "b.yaml", "---\n" + RECIPE + "learning_rate: 1e-5", messy=True)) == clean
    assert clean.config == TrainConfig(output_dir="out", learning_rate=1e-5) and list(clean.rewards) == [
        "zeta",
        "alpha",
    ]


def test_flags_override_the_file(tmp_path):
    path = write(tmp_path / "a.yaml", RECIPE + "max_steps: 9\ndataset_args: {limit: 3}")
    flags = [
        "--max_steps",
        "2",
        "--weight_concentration=null",
        "--dataset_args.source",
        "here",
        "--rewards.alpha.max_words",
        "4",
    ]
    recipe = read_recipe(path, [*flags, "--report_to", "[tensorboard]"])
    assert recipe.config == TrainConfig(
        output_dir="out", max_steps=2, weight_concentration=None, report_to=("tensorboard",)
    )
    assert recipe.data.dataset_args == {"limit": 3, "source": "here"}
    assert recipe.rewards == {"zeta": "tool_format", "alpha": {"use": "tool_length", "max_words": 4}}


def test_a_flag_takes_dashes_or_underscores_and_a_value_keeps_its_own(tmp_path):
    path = write(tmp_path / "a.yaml", RECIPE)
    recipe = read_recipe(path, ["--max-steps", "2", "--output-dir=a-b", "--dataset-args.my-key", "x-y"])
    assert recipe == read_recipe(path, ["--max_steps", "2", "--output_dir=a-b", "--dataset_args.my-key", "x-y"])
    assert (recipe.config.output_dir, recipe.data.dataset_args) == ("a-b", {"my-key": "x-y"})


@pytest.mark.parametrize("text", ["Answer: yes", "{{ messages }}", "[a]", "007"])
def test_a_prompts_text_stays_text(tmp_path, text):
    path = write(tmp_path / "a.yaml", RECIPE + f"chat_template: {json.dumps(text)}")
    config = read_recipe(path, ["--system-prompt", text, "--chat_template_kwargs.enable_thinking", "false"]).config
    assert (config.system_prompt, config.chat_template) == (text, text)
    assert config.chat_template_kwargs == {"enable_thinking": False}


def test_the_config_offers_every_weighting_of_the_core():
    assert get_args(get_type_hints(TrainConfig)["negative_weighting"]) == get_args(NegativeWeighting)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (RECIPE + "max_step: 3", [], "max_step"),
        (RECIPE, ["--max_stepz", "3"], "max_stepz"),
        (RECIPE + "max_steps: many", [], "max_steps"),
        (RECIPE + "max_steps: 0", [], "max_steps: Input should be greater than 0"),
        (RECIPE + "epsilon_high: 0", [], "epsilon_high: Input should be greater than 0"),
        (RECIPE, ["--top-p", "1.5"], "top_p: Input should be less than or equal to 1"),
        (RECIPE + "method: ppo", [], "unknown method 'ppo'"),
        (RECIPE + "  zeta: tool_length", [], r"'zeta' is set twice \(line 7\)"),
        (RECIPE + "\tseed: 1", [], "line 7"),
        (RECIPE.replace("model: m\n", ""), [], "model"),
        (RECIPE, [], "no file d.jsonl"),
        ("", [], "setting: value"),
    ],
)
def test_a_bad_recipe_gives_a_short_error(tmp_path, text, flags, message):
    with pytest.raises(SystemExit, match=message) as caught:
        main([str(write(tmp_path / "r.yaml", text)), *flags])
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize("messy", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d [1].jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)),
        ("d.json", json.dumps(ROWS, indent=1)),
        ("d.CSV", 'question, gold\nNone, x\n007,x\n"é, ""so""",x\n2024-01-02,x'),
    ],
    ids=["jsonl", "json", "csv"],
)
def test_every_format_gives_the_same_rows(tmp_path, name, text, messy):
    table = load_table(write(tmp_path / name, text, messy), prompt_column="question")
    assert table.to_list() == [{"prompt": row["question"], "gold": "x"} for row in ROWS]


def test_text_that_looks_like_a_date_stays_text(tmp_path):
    rows = [{"prompt": "when?", "ground_truth": day, "extra": {"at": [day]}} for day in ("2024-01-02", "1999-12-31")]
    assert load_table(write(tmp_path / "d.jsonl", "\n".join(map(json.dumps, rows)))).to_list() == rows


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("d.csv", "", "empty"),
        ("d.csv", "question;gold\na;b", "no column 'prompt'.*set prompt_column"),
        ("d.csv", "prompt,gold\nwell, then,b", "quotes around"),
        ("d.jsonl", '{"prompt": ', "cannot read"),
        ("d.txt", "a", "cannot tell the format"),
    ],
)
def test_bad_data_is_named(tmp_path, name, text, message):
    with pytest.raises(PrismError, match=message):
        load_table(write(tmp_path / name, text))


def test_verls_parquet_and_compute_score_train_unchanged(base_model, tmp_path):
    row = {
        "data_source": "s",
        "prompt": [{"role": "user", "content": "a"}],
        "reward_model": {"ground_truth": "42"},
        "extra_info": {"i": 3},
    }
    Dataset.from_list([row]).to_parquet(tmp_path / "train.parquet")
    write(
        tmp_path / "r.py",
        "def compute_score(data_source, solution_str, ground_truth, extra_info):\n"
        "  return int(ground_truth) + extra_info['i']",
    )
    recipe = f"model: {base_model}\ndataset: {tmp_path}\nrewards: {{r: '{tmp_path}/r.py:compute_score'}}"
    recipe += "\nmonitors: {m: tool_length}"
    main(
        [
            str(write(tmp_path / "r.yaml", recipe)),
            f"--output_dir={tmp_path}/run",
            "--max_steps=1",
            "--max_completion_length=2",
        ]
    )
    (metrics,) = RunFolder(tmp_path / "run").metrics()
    assert (metrics["rewards/r/mean"], metrics["monitors/m"]) == (45, 0)
