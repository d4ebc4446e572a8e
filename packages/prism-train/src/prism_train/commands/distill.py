"""`prism-train distill`."""

import json
import os
from collections.abc import Sequence

from prism_infer.internal import Parser, parse_weights, take
from prism_train.commands.flags import add_run_flags, rewards_of
from prism_train.settings.config import RL, TrainConfig, tagged
from prism_train.settings.distillation import DISTILL_DEFAULTS
from prism_train.settings.recipe import Data, parse_flags


def distill(arguments: Sequence[str]) -> None:
    parser = Parser(
        prog="prism-train distill",
        description="Distil a PRISM policy into an ordinary model at --weights, or into a blend policy without them. "
        "Prompts, rewards, temperature and lengths default to those of the policy's run.",
    )
    parser.add_argument("policy", help="A run folder, a policy folder or a hub id.")
    parser.add_argument("--out", required=True, help="The folder to write. Checkpoints go to OUT-run.")
    parser.add_argument("--weights", help="name=0.7,other=0.3 or a preset.")
    parser.add_argument("--gamma", type=float)
    parser.add_argument("--strength", type=float, help="By default the preset's or the policy's.")
    add_run_flags(parser)
    parser.add_class_arguments(Data)
    parser.add_class_arguments(TrainConfig, skip={"output_dir", *tagged(RL)})
    parser.set_defaults(DISTILL_DEFAULTS)
    flags = parse_flags(parser, arguments, defaults=False)
    weights, rewards = parse_weights(flags.get("weights")), rewards_of(flags)

    from prism_train.data.tables import load_data
    from prism_train.jobs import distill as job

    dataset, eval_dataset = load_data(Data(**take(Data, flags)))
    report = job.distill(
        flags["policy"],
        flags["out"],
        weights=weights,
        strength=flags.get("strength"),
        dataset=dataset,
        eval_dataset=eval_dataset,
        rewards=rewards,
        **take(TrainConfig, flags),  # with gamma and base_model, which `distill` takes for the teacher
    )
    if os.environ.get("RANK", "0") == "0":
        print(f"{json.dumps(report, indent=2)}\nThe student is in {flags['out']}")
