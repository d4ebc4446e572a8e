"""The `prism-train` command."""

import sys
from collections.abc import Sequence

from pydantic import ValidationError

from prism_infer.internal import short_errors
from prism_rewards import RewardError
from prism_train.commands.distill import distill
from prism_train.commands.evaluate import evaluate
from prism_train.commands.train import train
from prism_train.commands.tune import tune

_COMMANDS = {"eval": evaluate, "tune": tune, "distill": distill}


def main(argv: Sequence[str] | None = None) -> None:
    """A first word that is no subcommand is a recipe."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    with short_errors(RewardError, ValidationError):
        if arguments and arguments[0] in _COMMANDS:
            _COMMANDS[arguments[0]](arguments[1:])
        else:
            train(arguments)
