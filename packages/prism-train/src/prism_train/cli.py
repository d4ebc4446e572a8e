"""The `prism-train` command."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from jsonargparse import ArgumentParser
from pydantic import ValidationError

from prism_infer.errors import short_errors
from prism_infer.policy.config import parse_weights
from prism_rewards import RewardError
from prism_rewards.references import parse_reward_flags
from prism_train.jobs.distill import DEFAULTS, distill
from prism_train.settings.config import TrainConfig
from prism_train.settings.recipe import Data, parse_flags, read_recipe, take

_RL_ONLY = {
    *("method", "reward_weights", "update", "weight_concentration", "gamma", "negative_weighting", "shared_positive"),
    *("negative_branch", "individual_rollouts", "prefix_length", "prefix_learning_rate", "epsilon", "epsilon_high"),
    *("beta", "warm_start_steps", "warm_start_learning_rate", "warm_start_column", "eval_steps", "model_revision"),
    *("num_completions_to_log", "default_weight_share"),
}


def _train(arguments: Sequence[str]) -> str:
    has_file = bool(arguments) and not arguments[0].startswith("-")
    recipe = read_recipe(Path(arguments[0]), arguments[1:]) if has_file else read_recipe(None, arguments or ["--help"])
    return f"The policy is in {recipe.trainer().train()}"


def _distill(arguments: Sequence[str]) -> str:
    parser = ArgumentParser(
        prog="prism-train distill",
        description="Distil a policy at one weighting into an ordinary Hugging Face model. "
        "Prompts, rewards, temperature and lengths default to those of the policy's run.",
        exit_on_error=False,
    )
    parser.add_argument("policy", help="A run folder, a policy folder or a hub id.")
    parser.add_argument("--out", required=True, help="The model folder to write.")
    parser.add_argument("--weights", help="name=0.7,other=0.3 or a preset. By default the policy's.")
    parser.add_argument("--gamma", type=float)
    parser.add_argument("--reward", action="append", help="name=file.py:function, for the report; repeat for each.")
    parser.add_class_arguments(Data)
    parser.add_class_arguments(TrainConfig, skip={"output_dir", *_RL_ONLY})
    parser.set_defaults(DEFAULTS)
    given = parse_flags(parser, arguments, defaults=False)
    dataset, eval_dataset = Data(**take(Data, given)).load()
    report = distill(
        given["policy"],
        given["out"],
        weights=parse_weights(given.get("weights")),
        dataset=dataset,
        eval_dataset=eval_dataset,
        rewards=parse_reward_flags(given.get("reward")),
        **take(TrainConfig, given),  # with gamma, which `distill` takes for the teacher
    )
    return f"{json.dumps(report, indent=2)}\nThe model is in {given['out']}"


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    with short_errors(RewardError, ValidationError):
        message = _distill(arguments[1:]) if arguments[:1] == ["distill"] else _train(arguments)
    if os.environ.get("RANK", "0") == "0":
        print(message)
