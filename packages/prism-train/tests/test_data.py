"""What was written in a file is what rewards get, and held-out files are never trained on."""

import gzip
import json

import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given, settings, strategies as st

from prism_infer import PrismError
from prism_train import load_table
from prism_train.data.prompts import Prompts
from prism_train.data.tables import load_data
from prism_train.run.saved import SavedRun, save_prompts
from prism_train.settings.recipe import Data
from runs import train
from tiny import make_tokenizer

AWKWARD = ["007", "3.10", "true", "null", '"x"', "[1]", "2024-01-02", "\ud83d", 1e-12, 0.1 + 0.2, 2**70, -0.0, 1, {}]
VALUE = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from(AWKWARD),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b", "", "_type"]), inner),
    max_leaves=6,
)
TOKENIZER = make_tokenizer()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@settings(max_examples=200)
@given(values=st.lists(VALUE, min_size=1, max_size=4))
def test_any_json_value_survives_jsonl_json_and_the_run_folders_copy(tmp_path_factory, values):
    folder, rows = tmp_path_factory.mktemp("values"), [{"prompt": "q", "value": value} for value in values]
    write(folder / "run.json", '{"format_version": 1, "identity": {}}')
    for name, text in (("a.jsonl", "\n".join(map(json.dumps, rows))), ("a.json", json.dumps(rows, indent=1))):
        table = load_table(write(folder / name, text))
        save_prompts(folder / "prompts.parquet", Prompts(table, TOKENIZER, max_length=None, drop_overlong=False))
        assert repr(list(table)) == repr(list(SavedRun(folder).prompts())) == repr(rows)


def test_rewards_get_the_values_of_a_folder_as_written(base_model, tmp_path):
    rows, seen = [{"question": f"q{i}", "value": value} for i, value in enumerate(AWKWARD)], {}
    for index, row in enumerate(rows):
        write(tmp_path / f"data/{index:02d}.jsonl", json.dumps(row))

    def notes(prompts, value, **_):
        seen.update(zip(prompts, value, strict=True))
        return [0] * len(prompts)

    table = load_table(tmp_path / "data", prompt_column="question").filter(bool).shuffle(seed=0)
    train(base_model, tmp_path / "run", rewards={"a": notes}, dataset=table, max_steps=1, prompts_per_step=len(rows))
    assert repr([seen[row["question"]] for row in rows]) == repr(AWKWARD)


def test_a_data_sets_transform_is_applied():
    table = Dataset.from_dict({"prompt": ["a"]}).with_transform(
        lambda rows: {"prompt": [p + "!" for p in rows["prompt"]]}
    )
    assert Prompts(table, TOKENIZER, max_length=None, drop_overlong=False).row(0) == {"prompt": "a!"}


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["007", "12"], ["007", "12"]),
        (["3.10", "3.9"], ["3.10", "3.9"]),
        (["true", "false"], ["true", "false"]),
        (["1e3", "1_0", " 1", "nan"], ["1e3", "1_0", " 1", "nan"]),
        (["18", "2.5", "", "-1e-12", str(2**70)], [18, 2.5, None, -1e-12, 2**70]),
        (["1"] * 20000 + ["01"], ["1"] * 20000 + ["01"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_csv_column_becomes_numbers_only_if_no_spelling_changes(tmp_path, cells, values):
    table = load_table(write(tmp_path / "a.csv", "prompt,gold\n" + "".join(f"7,{cell}\n" for cell in cells)))
    assert repr(list(table["gold"])) == repr(values) and table[0]["prompt"] == "7"


CLEAN = [{"prompt": 'Né, "x"; y\nz', "ground_truth": "007"}, {"prompt": "None", "ground_truth": "B"}]
CSV = 'prompt,ground_truth\n"Né, ""x""; y\nz",007\nNone,B\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CLEAN)


def separated(separator):
    return CSV.replace("t,g", f"t{separator}g").replace('",0', f'"{separator}0').replace("e,B", f"e{separator}B")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", separated(";")),
        ("a.csv", "sep=;\n" + separated(";")),
        ("a.csv", separated(", ")),
        ("a.CSV", separated("\t")),
        ("a.tsv", separated("\t")),
        ("a.csv", CSV.replace("prompt,ground_truth", '"Prompt ","GROUND_TRUTH"')),
        ("a.csv", "My prompts,\n,\n" + CSV + ",\n\n ,\n"),
        ("a.csv", CSV.replace("h\n", "h,,\n").replace("7\n", "7,,\n")),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("a.jsonl", JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.ndjson", JSONL.replace("prompt", "Prompt").replace("ground", "Ground")),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, name, content):
    assert list(load_table(write(tmp_path / name, content))) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV.encode("cp1252"), "is not UTF-8"),
        ("a.tsv", separated("\t").encode("utf-16"), "is not UTF-8"),
        ("a.csv", CSV + "a, b,c\n", "line 5 of .* has more cells"),
        ("a.csv", CSV + '"a,b\nc,d\n', "line 5 of .* unclosed quote"),
        ("a.csv", CSV + CSV, "line 5 of .* repeats the header"),
        ("a.csv", "prompt,a,a\nq,1,2\n", "two columns named 'a'"),
        ("a.csv", "Prompt,a,A\nq,1,2\n", "differ only in case"),
        ("a.csv", "prompt,a\n", "has no rows"),
        ("a.jsonl", "My prompts\n" + JSONL, "line 1"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_an_ambiguous_file_is_named(tmp_path, name, content, message):
    with pytest.raises(PrismError, match=message):
        load_table(write(tmp_path / name, content))


def folder_of(tmp_path, *names):
    for name in names:
        write(tmp_path / name, json.dumps({"prompt": name}))
    return tmp_path


@pytest.mark.parametrize(
    "names",
    [
        ("training.jsonl", "val.jsonl"),
        ("trainset.jsonl", "testset.jsonl"),
        ("myTrain.jsonl", "held_out.jsonl"),
        ("train_test_split/train.jsonl", "train_test_split/test.jsonl"),
        ("train/0.jsonl", "dev/0.jsonl"),
    ],
)
def test_a_folder_keeps_its_held_out_files_apart_and_says_what_it_read(tmp_path, names, caplog):
    folder = str(folder_of(tmp_path, *names))
    tables = load_data(Data(dataset=folder, eval_dataset=folder))
    assert [list(table["prompt"]) for table in tables] == [[name] for name in names]
    assert all(name in caplog.text for name in names)


@pytest.mark.parametrize(
    ("names", "source", "split", "message"),
    [
        (["prompts.jsonl", "eval.jsonl"], "", None, "no file for the split 'train'"),
        (["a.jsonl"], "", "test", "no file for the split 'test'"),
        (["train.jsonl"], "train.jsonl", "test", "no file for the split 'test'"),
        (["a.jsonl"], "a.jsonl", "validation", "no file for the split 'validation'"),
        (["train_and_test.jsonl"], "", None, "several splits"),
        (["test/train_times.jsonl"], "", None, "several splits"),
    ],
)
def test_an_unclear_or_missing_split_is_refused(tmp_path, names, source, split, message):
    with pytest.raises(PrismError, match=message):
        load_table(folder_of(tmp_path, *names) / source, split=split)


def test_a_folder_without_splits_cannot_be_its_own_held_out_set(tmp_path):
    folder = str(folder_of(tmp_path, "a.jsonl", "latest.jsonl"))
    assert len(load_table(folder)) == 2
    with pytest.raises(PrismError, match="gives the training rows"):
        load_data(Data(dataset=folder, eval_dataset=folder))


def test_a_data_set_saved_to_disk(tmp_path):
    DatasetDict({name: Dataset.from_dict({"prompt": [name]}) for name in ("test", "train")}).save_to_disk(tmp_path)
    assert [load_table(tmp_path, split=split)[0]["prompt"] for split in (None, "test")] == ["train", "test"]
    with pytest.raises(PrismError, match="no split 'validation'"):
        load_table(tmp_path, split="validation")


@pytest.mark.parametrize(("default", "expected"), [("train", "test"), ("dev", "dev")])
def test_a_loader_gives_held_out_rows_for_evaluation(tmp_path, default, expected):
    code = f"from datasets import Dataset\ndef rows(split='{default}'): return Dataset.from_dict({{'prompt': [split]}})"
    _, held_out = load_data(Data(eval_dataset=f"{write(tmp_path / 'mine.py', code)}:rows"))
    assert held_out[0]["prompt"] == expected
