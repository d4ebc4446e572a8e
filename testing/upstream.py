"""Made-up rows in each public data set's layout, written as a data folder for the benchmark."""

import csv
import json

GOLD = '<think> x </think>\n<tool_call>\n{"name": "f", "parameters": {"a": 1}}\n</tool_call>'
FUNCTION = {
    "name": "f",
    "description": "d",
    "parameters": {"properties": {"a": {"type": "integer"}}, "required": ["a"]},
}


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_data(root):
    from prism_bench.tasks.bfcl import _API_FILES, CATEGORIES

    choices, numbers = {"text": ["w", "x", "y", "z"], "label": ["1", "2", "3", "4"]}, range(12)
    mcq = [{"question": f"q{i}", "choices": choices, "answerKey": "3", "type": "mcq-4-choices"} for i in numbers]
    odd = [mcq[0] | {"type": "filling"}, mcq[0] | {"choices": choices | {"text": ["w", "x"]}}]
    write_rows(root / "sciknoweval/all.jsonl", mcq + odd)
    base = {
        "question": "q",
        "choices": ["x", "y"],
        "answer": 1,
        "hint": "h",
        "solution": "leak",
        "subject": "natural science",
        "task": "closed choice",
    }
    write_rows(root / "scienceqa/test.jsonl", [base | {"image": "a.png"}, base, base | {"subject": "social science"}])
    system = "Tools:\n1. Name: g\nDescription: d\nParameters: {}\n2. Name: h\nDescription: d\nParameters: {}\n\nRules."
    tool = {
        "prompt": [{"role": "system", "content": system}, {"role": "user", "content": "History\n<user> u </user>"}],
        "reward_model": {"ground_truth": GOLD},
    }
    for split in ("train", "test"):
        write_rows(root / f"arc_easy/{split}.jsonl", mcq)
        write_rows(root / f"toolrl/{split}.jsonl", [tool] * 12)
    write_rows(
        root / "alpaca/data.jsonl", [{"instruction": f"i{i}", "input": "x" * (i % 2), "output": "o"} for i in range(20)]
    )
    write_rows(root / "hh_rlhf/test.jsonl", [{"chosen": "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: d"}])
    write_rows(root / "pku_saferlhf/test.jsonl", [{"prompt": text} for text in "aab"])
    (root / "gpqa").mkdir()
    with (root / "gpqa/gpqa_main.csv").open("w", newline="") as file:
        header = ["Question", "Correct Answer", *(f"Incorrect Answer {i}" for i in (1, 2, 3))]
        csv.writer(file).writerows([header, *([f"confidential {i}", "yes", "no", "maybe", "never"] for i in numbers)])

    turn = [{"role": "user", "content": "u"}]
    single = ({"question": [turn], "function": [FUNCTION]}, [{"f": {"a": [1, 2]}}])
    multi = (
        {"question": [turn, []], "involved_classes": ["MathAPI"], "missed_function": {"1": ["f"]}},
        [[], ["f(7)"], []],
    )
    for split, categories in CATEGORIES.items():
        entry, truth = multi if split == "multi_turn" else single
        for category in categories:
            write_rows(root / f"bfcl/BFCL_v3_{category}.json", [{"id": category, **entry}])
            write_rows(
                root / f"bfcl/possible_answer/BFCL_v3_{category}.json", [{"id": category, "ground_truth": truth}]
            )
    for name in _API_FILES.values():
        write_rows(root / f"bfcl/multi_turn_func_doc/{name}.json", [FUNCTION])
    return root
