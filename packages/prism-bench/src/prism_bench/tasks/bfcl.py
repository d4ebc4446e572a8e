"""BFCL-v3, read out of the bfcl-eval wheel without installing it, in the layout of ToolRL's prompts."""

import ast
import json
import subprocess
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from datasets import Dataset
from huggingface_hub import cached_assets_path

from prism_bench.tasks.bfcl_check import Key, exactly
from prism_bench.tasks.sources import Row, build
from prism_bench.tasks.toolrl_layout import Layout
from prism_bench.tasks.tools import toolrl as load_toolrl
from prism_infer import PrismError
from prism_infer.internal import Location, blame
from prism_rewards.internal import Call

VERSION = "2025.8.6.2"  # the last release with v3 data
CATEGORIES = {
    "non_live": ("simple", "java", "javascript", "multiple", "parallel", "parallel_multiple"),
    "live": ("live_simple", "live_multiple", "live_parallel", "live_parallel_multiple"),
    "multi_turn": ("multi_turn_base", "multi_turn_miss_func", "multi_turn_miss_param", "multi_turn_long_context"),
}
_API_FILES = {
    "GorillaFileSystem": "gorilla_file_system",
    "MathAPI": "math_api",
    "MessageAPI": "message_api",
    "TwitterAPI": "posting_api",
    "TicketAPI": "ticket_api",
    "TradingBot": "trading_bot",
    "TravelAPI": "travel_booking",
    "VehicleControlAPI": "vehicle_control",
}


def fetch_wheel() -> Path:
    folder = cached_assets_path("prism", "bfcl", VERSION)
    wheel = folder / f"bfcl_eval-{VERSION}-py3-none-any.whl"
    if not zipfile.is_zipfile(wheel):
        command = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", str(folder)]
        if subprocess.run(
            [sys.executable, "-m", "pip", *command, f"bfcl-eval=={VERSION}"], capture_output=True
        ).returncode:
            raise PrismError(f"pip cannot download bfcl-eval=={VERSION}; give its wheel or data folder as `source`")
    return wheel


def data_root(source: Location | None) -> Traversable:
    path = fetch_wheel() if source is None else Path(source).expanduser()
    if path.is_dir():
        path = next(path.glob("bfcl_eval-*.whl"), path)
    with blame(f"{path} is neither the bfcl-eval wheel nor its data folder"):
        return path if path.is_dir() else zipfile.Path(path, "bfcl_eval/data/")


def _lines(root: Traversable, name: str) -> list[Row]:
    with blame(f"cannot read {name}; v3 data is in bfcl-eval {VERSION}"):
        return [json.loads(line) for line in root.joinpath(name).read_bytes().splitlines() if line.strip()]


def entries(root: Traversable, category: str) -> Iterator[tuple[Row, list[Any]]]:
    """Each question with its ground truth."""
    answers = {row["id"]: row["ground_truth"] for row in _lines(root, f"possible_answer/BFCL_v3_{category}.json")}
    return ((row, answers[row["id"]]) for row in _lines(root, f"BFCL_v3_{category}.json"))


def answer_key(functions: Sequence[Row], ground_truth: Sequence[Row]) -> Key:
    schemas = {function["name"]: function["parameters"] for function in reversed(functions)}
    return [
        {"name": name, "allowed": allowed, "schema": schemas[name]}
        for call in ground_truth
        for given, allowed in call.items()
        for name in [given if len(functions) > 1 else functions[0]["name"]]  # a few answers abbreviate a lone function
    ]


def _first_choices(value: Any) -> Any:
    if isinstance(value, list):
        return [_first_choices(item) for item in value]
    if not isinstance(value, dict):
        return value
    given = {
        name: [v for v in options if v != ""] if isinstance(options, list) else [options]
        for name, options in value.items()
    }
    return {name: _first_choices(options[0]) for name, options in given.items() if options}


def concrete_calls(key: Key) -> list[Call]:
    """One gold answer: the first allowed value of each parameter that has one."""
    return [Call(expected["name"], _first_choices(expected["allowed"])) for expected in key]


def _row(name: str, prompt: list[dict[str, str]], gold: str, key: Key) -> Row:
    return {"id": name, "prompt": prompt, "ground_truth": gold, "answer_key": json.dumps(key)}


def _tagged(messages: Sequence[Mapping[str, str]]) -> list[str]:
    return [f"<{message['role']}> {message['content']} </{message['role']}>" for message in messages]


def _gold_call(text: str, functions: Sequence[Row]) -> Call:
    """Read one of the data set's call strings, naming positional arguments by the schema's order."""
    node = ast.parse(text, mode="eval").body
    assert isinstance(node, ast.Call)
    name = ast.unparse(node.func)
    order = next(function["parameters"]["properties"] for function in functions if function["name"] == name)
    nodes = dict(zip(order, node.args, strict=False)) | {keyword.arg: keyword.value for keyword in node.keywords}
    return Call(name, json.loads(json.dumps({key: ast.literal_eval(value) for key, value in nodes.items()})))


def _turns(
    entry: Row, ground_truth: Sequence[Sequence[str]], apis: Mapping[str, list[Row]], layout: Layout
) -> Iterator[Row]:
    """A row per user turn, with the gold calls of earlier turns as history. Nothing is executed."""
    functions = [function for api in entry["involved_classes"] for function in apis[api]]
    history: list[str] = []
    for turn, (messages, texts) in enumerate(zip(entry["question"], ground_truth, strict=False)):
        late = {name for at, names in entry.get("missed_function", {}).items() if int(at) > turn for name in names}
        history += _tagged(messages or [{"role": "user", "content": "More tools are available now. Please go on."}])
        gold = [_gold_call(text, functions) for text in texts]
        prompt = layout.prompt([function for function in functions if function["name"] not in late], history)
        history.append(layout.turn(gold))
        yield _row(f"{entry['id']}/{turn}", prompt, history[-1], exactly(gold))


def bfcl(
    source: Location | None = None, *, split: str = "non_live", toolrl: Location | None = None, limit: int | None = None
) -> Dataset:
    """`split` is non_live, live or multi_turn; the relevance categories are left out, as in the paper's counts.

    `toolrl` is the source of ToolRL's rows, whose wording the prompts take.
    """
    if split not in CATEGORIES:
        raise PrismError(f"BFCL's split must be one of {', '.join(CATEGORIES)}, got {split!r}")
    root, layout = data_root(source), Layout.of(load_toolrl(toolrl))
    found = [pair for category in CATEGORIES[split] for pair in entries(root, category)]
    if split == "multi_turn":
        apis = {api: _lines(root, f"multi_turn_func_doc/{file}.json") for api, file in _API_FILES.items()}
        rows = [row for entry, truth in found for row in _turns(entry, truth, apis, layout)]
    else:
        rows = []
        for entry, truth in found:
            key = answer_key(entry["function"], truth)
            prompt = layout.prompt(entry["function"], _tagged(entry["question"][0]))
            rows.append(_row(entry["id"], prompt, layout.turn(concrete_calls(key)), key))
    return build("BFCL", rows, dict, limit)
