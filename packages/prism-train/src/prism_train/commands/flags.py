"""The flags that `eval` and `tune` share."""

from collections.abc import Mapping
from typing import Any

from prism_infer.internal import Parser, given
from prism_rewards.internal import parse_reward_flags


def add_trial_flags(parser: Parser, *, dataset_help: str, split: str | None) -> None:
    parser.add_argument("--dataset", help=dataset_help)
    parser.add_argument("--split", type=str | None, default=split, help="Of a folder, a hub id or a loader.")
    parser.add_argument("--prompt_column", default="prompt")
    parser.add_argument("--reward", action="append", help="name=file.py:function, once each; by default the run's.")
    parser.add_argument("--temperature", type=float, help="By default the run's.")
    parser.add_argument("--max_new_tokens", type=int, help="By default the run's.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"])
    parser.add_argument("--device", help="By default the GPU, if there is one.")
    parser.add_argument("--trust_remote_code", action="store_true")


def trial_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """As `evaluate` and `tune` take them. This reads the data set."""
    options = given(flags, "temperature", "max_new_tokens", "seed", "dtype", "device", "trust_remote_code")
    options |= {"rewards": parse_reward_flags(flags["reward"]), "progress": True}
    if flags["dataset"]:
        from prism_train.data.tables import load_table

        options["dataset"] = load_table(flags["dataset"], split=flags["split"], prompt_column=flags["prompt_column"])
    return options
