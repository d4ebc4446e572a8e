"""Our Acc/B against bfcl-eval's own checker, both read from its wheel."""

import copy
import sys
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest

from prism_bench.tasks.bfcl import CATEGORIES, answer_key, bfcl, concrete_calls, data_root, entries, fetch_wheel
from prism_bench.tasks.bfcl_check import accepts
from prism_bench.tasks.tools import measure
from prism_rewards import tool_correctness, tool_format
from prism_rewards.builtin.tools import Call
from upstream import write_data


@pytest.fixture
def official(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(fetch_wheel())
    monkeypatch.setenv("BFCL_PROJECT_ROOT", str(tmp_path))
    # The checker imports every vendor's SDK only to look up this one flag.
    models = SimpleNamespace(MODEL_CONFIG_MAPPING=defaultdict(lambda: SimpleNamespace(underscore_to_dot=False)))
    monkeypatch.setitem(sys.modules, "bfcl_eval.constants.model_config", models)
    from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker

    return ast_checker


def changed(value):
    yield from (None, "", [], {}, str(value), [value], True, 1)
    if isinstance(value, str):
        yield from (value.upper(), value.replace(" ", "_") + ".", value + "x")
    elif isinstance(value, int | float):
        yield from (value + 1, float(value), int(value))
    elif isinstance(value, list) and value:
        yield from (value[::-1], value[1:], *([item, *value[1:]] for item in changed(value[0])))
    elif isinstance(value, dict) and value:
        first, *rest = value
        yield from (
            {k: value[k] for k in rest},
            value | {"extra": 1},
            *(value | {first: v} for v in changed(value[first])),
        )


def mutations(calls, key):
    first, *rest = calls
    yield from (calls[::-1], rest, [*calls, first], [first] * len(calls), [first._replace(name="other"), *rest])
    yield [Call(first.name, first.parameters | {"unknown": 1}), *rest]
    for name, allowed in key[0]["allowed"].items():
        yield [Call(first.name, {k: v for k, v in first.parameters.items() if k != name}), *rest]
        for value in (*allowed[-1:], *changed(first.parameters.get(name))):
            yield [Call(first.name, first.parameters | {name: value}), *rest]


def test_agreement_on_every_python_row(official):
    counts, root = Counter(), data_root(None)
    for category in {*CATEGORIES["non_live"], *CATEGORIES["live"]} - {"java", "javascript"}:
        for entry, truth in entries(root, category):
            key = answer_key(entry["function"], truth)
            gold = concrete_calls(key)
            counts["rows"] += 1
            counts["gold accepted"] += accepts(gold, key)
            for calls in (gold, *mutations(gold, key)):
                output = [{call.name: copy.deepcopy(call.parameters)} for call in calls]
                try:
                    expected = official(entry["function"], output, truth, "Python", category, "m")["valid"]
                except (AttributeError, TypeError):
                    counts["official checker raised"] += 1
                    expected = False
                assert accepts(calls, key) == expected, (entry["id"], calls)
                counts["accepted" if expected else "rejected"] += 1
    print("agree:", dict(counts))
    assert (
        counts["rows"] == 2351
        and counts["gold accepted"] >= 2341
        and min(counts["accepted"], counts["rejected"]) > 10_000
    )


@pytest.mark.parametrize(("split", "count"), [("non_live", 1150), ("live", 1351), ("multi_turn", 3380)])
def test_row_counts_and_gold_replies(split, count, tmp_path):
    rows = bfcl(split=split, toolrl=write_data(tmp_path) / "toolrl")
    golds = list(rows["ground_truth"])
    rewards = zip(tool_format(golds, ground_truth=golds), tool_correctness(golds, ground_truth=golds), strict=True)
    scores = [
        measure(row, row["ground_truth"], {"format": form, "correctness": correctness, "length": 0})
        for row, (form, correctness) in zip(rows, rewards, strict=True)
    ]
    assert len(rows) == count and all(score["Acc/R+Fmt"] == 100 for score in scores)
    assert sum(score["Acc/B"] for score in scores) / count > 99
