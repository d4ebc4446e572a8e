"""Tool use: ToolRL's data, and the metrics for it and for BFCL."""

import json
import math
from collections.abc import Mapping
from typing import Any

from datasets import Dataset

from prism_bench.tasks.bfcl_check import accepts, exactly
from prism_bench.tasks.sources import Row, build, upstream_rows
from prism_infer.internal import Location
from prism_rewards.internal import Call, after_thought, between, is_still_thinking, parse_call

_URL = "https://raw.githubusercontent.com/qiancheng0/ToolRL/8cee13e/dataset/rlla_4k/{}.parquet"


def toolrl(source: Location | None = None, *, split: str = "train", limit: int | None = None) -> Dataset:
    """ToolRL has no hub id, so its files come from its repository. The gold answer is the warm start's reply too."""

    def convert(row: Row) -> Row:
        gold = row["reward_model"]["ground_truth"]
        return {"prompt": row["prompt"], "ground_truth": gold, "completion": gold}

    files = {"data_files": {split: _URL.format(split)}} if source is None else {}
    return build("ToolRL", upstream_rows(source, split, "parquet", unnamed=split == "train", **files), convert, limit)


def lenient_calls(text: str) -> list[Call]:
    """The last block's lines that parse. Nothing is ever evaluated as code."""
    calls = map(parse_call, (between(text, "tool_call", last=True) or "").split("\n"))
    return [call for call in calls if call and call.name != "None"]


def measure(row: Mapping[str, Any], text: str, rewards: Mapping[str, float]) -> dict[str, float]:
    """The paper's metrics (Appendix B.4.2), in percent.

    Acc/R is Equation 18: full marks for correctness, or no call where none is wanted. Acc/R+Fmt also wants the
    format, as the paper's table seems to. Reward is ours: the mean of the three rewards, each scaled to its range.
    """
    thinking = is_still_thinking(text)
    calls, gold = [] if thinking else lenient_calls(text), lenient_calls(row["ground_truth"])
    key = json.loads(row["answer_key"]) if "answer_key" in row else exactly(gold)
    correctness = rewards["correctness"] or 0
    exact = math.isclose(correctness, 3) if gold else not thinking and "<tool_call>" not in after_thought(text)
    return {
        "Fmt": 100 * rewards["format"],
        "Acc/R": 100.0 * exact,
        "Acc/R+Fmt": 100.0 * (exact and rewards["format"] == 1),
        "Acc/B": 100.0 * accepts(calls, key),
        "Length": 100 * rewards["length"],
        "Reward": 100 * (rewards["format"] + (correctness + 3) / 6 + rewards["length"]) / 3,
    }
