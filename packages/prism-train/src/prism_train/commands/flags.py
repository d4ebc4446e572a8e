"""The flags that `eval`, `tune` and `distill` share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from prism_infer.internal import Parser, given
from prism_rewards.internal import parse_reward_flags
from prism_train.settings.recipe import recipe_rewards


def add_run_flags(parser: Parser) -> None:
    """In place of what the run folder remembers."""
    parser.add_argument("--reward", action="append", help="name=file.py:function, once each; by default the run's.")
    parser.add_argument("--recipe", help="Take the rewards, with their arguments, from this recipe.")
    parser.add_argument("--base_model", help="Where an adapter's base model is, if it has moved.")


def rewards_of(flags: Mapping[str, Any]) -> Mapping[str, Any] | None:
    named = parse_reward_flags(flags.get("reward"))
    return recipe_rewards(Path(flags["recipe"])) | (named or {}) if flags.get("recipe") else named


def add_trial_flags(parser: Parser, *, dataset_help: str) -> None:
    parser.add_argument("--dataset", help=dataset_help)
    parser.add_argument("--split", help="Of a folder, a hub id or a loader.")
    parser.add_argument("--prompt_column", default="prompt")
    add_run_flags(parser)
    parser.add_argument("--temperature", type=float, help="By default the run's.")
    parser.add_argument("--max_new_tokens", type=int, help="By default the run's.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"])
    parser.add_argument("--device", help="By default the GPU, if there is one.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run code that a model or a run folder names.")


def trial_options(flags: Mapping[str, Any], usual_splits: Sequence[str]) -> dict[str, Any]:
    """As `evaluate` and `tune` take them. This reads the data set."""
    options = given(
        flags, "temperature", "max_new_tokens", "seed", "dtype", "device", "base_model", "trust_remote_code"
    )
    options |= {"rewards": rewards_of(flags), "progress": True}
    if flags["dataset"]:
        from prism_train.data.tables import load_split

        options["dataset"] = load_split(
            flags["dataset"], usual_splits, split=flags["split"], prompt_column=flags["prompt_column"]
        )
    return options
