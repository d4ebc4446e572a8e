"""`prism-train tune`."""

import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from prism_infer import PrismError
from prism_infer.internal import Parser, given
from prism_train.commands.flags import add_trial_flags, trial_options
from prism_train.data.files import HELD_OUT
from prism_train.display.tables import Table


def tune(arguments: Sequence[str]) -> None:
    parser = Parser(
        prog="prism-train tune",
        description="Choose weights for a goal and save them as a preset, or calibrate the policy's own strength.",
    )
    parser.add_argument("policy", help="A run folder, a policy folder or a hub id.")
    parser.add_argument("--maximize", help="A reward's name; by default the mean of all.")
    parser.add_argument("--require", action="append", help='Such as "format>=0.95"; may be repeated.')
    parser.add_argument("--name", default="tuned", help="The preset to add or replace.")
    parser.add_argument(
        "--calibrate", action="store_true", help="Find the largest strength at which each reward gains."
    )
    parser.add_argument("--max_strength", type=float, help="The largest that is tried; by default 6.")
    parser.add_argument("--no_save", action="store_true")
    parser.add_argument("--budget", type=int, help="Rollouts in all, confirmation included; by default 512.")
    parser.add_argument("--plot", help="By default pareto.png in the policy's folder.")
    add_trial_flags(parser, dataset_help="By default the run's prompts; to calibrate, its held-out ones.")
    flags = parser.read(arguments)
    if flags["calibrate"]:
        _calibrate(flags)
    else:
        _search(flags)


def _calibrate(flags: Mapping[str, Any]) -> None:
    if flags["maximize"] or flags["require"]:
        raise PrismError("--calibrate has no goal; leave --maximize and --require out, or run tune again for a preset")

    from prism_train.jobs.tuning.calibrate import calibrate

    options = given(flags, "budget", "max_strength") | trial_options(flags, HELD_OUT)
    result = calibrate(flags["policy"], save=not flags["no_save"], **options)
    rows = [
        [f"{end.strength:g}", end.reward, end.gain or "no score", f"{end.tokens:.1f}", repr(end.example[:120])]
        for end in result.tried
    ]
    caption = "Each reward with all the weight on it, against the default weights"
    Table(caption, ["Strength", "Reward", "Gain, ± 95%", "Tokens", "A reply"], rows).show()
    if result.strength == 1:
        print("No strength above 1 let every reward gain beyond noise. More held-out prompts or training may find one.")
    print(
        f"The strength is {result.strength:g}" + ("." if flags["no_save"] else ", and the policy now defaults to it.")
    )


def _search(flags: Mapping[str, Any]) -> None:
    folder = Path(flags["policy"])
    plot = flags["plot"] or (folder if folder.is_dir() else Path()) / "pareto.png"
    if not (flags["plot"] or folder.is_dir()) and Path(plot).exists():
        raise PrismError(f"{plot} exists; say where to draw the front with --plot")

    from prism_train.jobs.tuning import tune as job

    name = None if flags["no_save"] else flags["name"]
    options = given(flags, "maximize", "require", "budget", "max_strength") | trial_options(flags, ("train",))
    outcome = job.tune(flags["policy"], name=name, plot=plot, **options)
    weights = ",".join(f"{reward}={value:g}" for reward, value in outcome.preset.weights.items())
    choice = f"--weights {shlex.quote(weights)} --gamma {outcome.preset.gamma:g} --strength {outcome.preset.strength:g}"
    rows = [[reward, estimate, estimate.count] for reward, estimate in outcome.confirmed.items()]
    caption = f"{'Best' if outcome.meets_goal else 'Closest'}: {choice}"
    Table(caption, ["Reward", "On fresh prompts, ± 95%", "n"], rows).show()
    print(f"{outcome.rollouts} rollouts. The front is in {plot}")
    if not outcome.meets_goal:
        print(
            f"No weighting was confirmed to meet {' and '.join(flags['require'])}. Nothing was saved.\n"
            "The whole 95% interval must clear the bound; more prompts and a larger --budget narrow it."
        )
        sys.exit(1)
    if outcome.is_default:
        why = "missed a requirement" if outcome.gain and outcome.gain.above_zero else "is not clearly better"
        print(
            f"The default weights stay. The search's favourite gained {outcome.gain} and {why}; try a larger --budget."
        )
    else:
        print(f"It gains {outcome.gain} over the default weights.")
    if name is not None:
        print(f"Saved as a preset: use --weights {shlex.quote(name)}")
