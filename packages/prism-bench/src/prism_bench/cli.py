"""The `prism-bench` command."""

import argparse
import dataclasses
import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from prism_bench import gpu, machine
from prism_bench.demo import run_demo
from prism_bench.evaluation import evaluate, load_any
from prism_bench.harness import run as harness
from prism_bench.harness.cells import load_rows
from prism_bench.harness.profile import built_in, load_profile
from prism_bench.harness.store import Store
from prism_bench.harness.study import Study
from prism_bench.speed import decode, train
from prism_bench.speed.shapes import DEFAULT_MODEL, SHAPES
from prism_infer import PrismError, Sampling
from prism_infer.errors import short_errors
from prism_infer.policy.config import parse_weights
from prism_rewards import RewardError, load_reward
from prism_rewards.references import parse_reward_flags
from prism_train import load_table
from prism_train.display.estimates import Estimate
from prism_train.display.tables import Table
from prism_train.jobs.tuning.tune import tune


def _given(args: argparse.Namespace, *names: str) -> dict:
    """The flags that were set, so that each default is written once, where it is used."""
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _run(args: argparse.Namespace) -> bool:
    profile = harness.select(load_profile(args.profile), args.tables, args.methods, args.seeds)
    store = Store(args.out or Path("runs/bench") / built_in("profiles", args.profile).stem)
    if args.command == "run" and args.dry_run:
        return harness.dry_run(profile, store, args.data)
    failures = harness.run(profile, store, args.data, args.typed, compute=args.command == "run")
    for failure in failures:
        print(f"failed: {failure}", file=sys.stderr)
    print(f"{store.computed} cells computed. The report is {store.path / 'report.html'}")
    return not failures


def _eval(args: argparse.Namespace) -> bool:
    study = Study(load_profile(args.profile), Store(args.out), args.data)
    task, recipe_name = study.task(args.task), args.recipe or study.last_recipe(args.task)
    recipe = study.recipe(args.task, recipe_name)
    if unknown := set(args.sets or []) - task.tests.keys():
        raise PrismError(f"unknown test set {min(unknown)!r}; choose from {', '.join(task.tests)}")
    if args.out.exists() and any(args.out.iterdir()):
        raise PrismError(f"{args.out} is not empty; choose another --out")
    tests = {name: task.tests[name] for name in args.sets or task.tests}
    data = {name: load_rows(study.test_data(args.task, recipe_name, test)) for name, test in tests.items()}
    defaults: dict = {
        "max_new_tokens": recipe.config.max_completion_length,
        "temperature": study.profile.eval_temperature,
    }
    sampling = Sampling(**defaults | _given(args, "max_new_tokens", "temperature", "seed"))
    rewards = {name: load_reward(spec) for name, spec in recipe.rewards.items()}
    policy, results = load_any(args.model, dtype=args.dtype, device=args.device), {}
    args.out.mkdir(parents=True, exist_ok=True)
    for index, (name, test) in enumerate(tests.items(), 1):
        file = args.out / f"completions-{index}.jsonl"
        options: dict = {
            "limit": args.limit or test.limit,
            "max_prompt_length": test.max_prompt_length,
            "progress": True,
        }
        steering: dict = {"weights": parse_weights(args.weights), "gamma": args.gamma}
        result = evaluate(policy, data[name], rewards, task.measure, sampling, file, **options | steering)
        results[name] = result | {"completions": file.name}
        (args.out / "results.json").write_text(json.dumps({"command": args.typed, "sets": results}, indent=2) + "\n")
        rows = [
            [metric, Estimate.of_rows(mean, error, result["n"])] for metric, (mean, error) in result["metrics"].items()
        ]
        Table(f"{name}, n = {result['n']}", ["Metric", "Mean ± 95%"], rows).show()
    return True


def _speed(args: argparse.Namespace) -> bool:
    print(machine.describe(), flush=True)
    if args.kind == "decode":
        names = ("model", "batch_size", "prompt_tokens", "new_tokens", "repeats", "dtype", "device", "compile")
        decode.decoding_table(decode.measure_decoding(**_given(args, *names))).show()
    else:
        sizes = train.Sizes(**_given(args, *(field.name for field in dataclasses.fields(train.Sizes))))
        (train.against_trl if args.kind == "train" else train.scaling)(sizes).show()
    return True


def _tune(args: argparse.Namespace) -> bool:
    plot = args.plot or (Path(args.policy) if Path(args.policy).is_dir() else Path()) / "pareto.png"
    outcome = tune(
        args.policy,
        name=None if args.no_save else args.name,
        dataset=load_table(args.dataset, prompt_column=args.prompt_column) if args.dataset else None,
        rewards=parse_reward_flags(args.reward),
        plot=plot,
        progress=True,
        **_given(args, "maximize", "require", "budget", "temperature", "max_new_tokens", "seed", "dtype", "device"),
    )
    weights = ",".join(f"{name}={value:g}" for name, value in outcome.preset.weights.items())
    choice = f"--weights {shlex.quote(weights)} --gamma {outcome.preset.gamma:g}"
    rows = [[name, estimate, estimate.count] for name, estimate in outcome.confirmed.items()]
    Table(
        f"{'Best' if outcome.meets_goal else 'Closest'}: {choice}", ["Reward", "On fresh prompts, ± 95%", "n"], rows
    ).show()
    print(f"{outcome.rollouts} rollouts. The front is in {plot}")
    if not outcome.meets_goal:
        print(f"No weighting was confirmed to meet {' and '.join(args.require)}. Nothing was saved.")
    elif not args.no_save:
        print(f"Saved as a preset: use --weights {shlex.quote(args.name)}")
    return outcome.meets_goal


def _demo(args: argparse.Namespace) -> bool:
    run_demo(args.out, args.model, **_given(args, "seed", "update", "max_steps"))
    return True


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="prism-bench", description="Evaluate, tune and benchmark PRISM.")
    commands = parser.add_subparsers(dest="command", required=True)
    data_help = "a folder with a subfolder per loader, such as arc_easy/; other sets come from the hub"
    model_help = f"a hub id, a folder, or one of {', '.join(SHAPES)}"

    for name, about in (
        ("run", "run a profile and write its report"),
        ("report", "write the report from finished cells"),
    ):
        command = commands.add_parser(name, help=about)
        command.set_defaults(act=_run)
        command.add_argument("--profile", default="quick", help="quick, small, paper or a YAML file")
        command.add_argument("--data", type=Path, help=data_help)
        command.add_argument("--out", type=Path, help="by default runs/bench/PROFILE")
        command.add_argument("--tables", nargs="+", help="table1 to table5, table9, figure3 to figure5, pareto")
        command.add_argument("--methods", nargs="+")
        command.add_argument("--seeds", nargs="+", type=int)
        if name == "run":
            command.add_argument(
                "--dry-run", action="store_true", help="print the plan and check access to models and data"
            )

    decoding = argparse.ArgumentParser(add_help=False)
    decoding.add_argument("--temperature", type=float)
    decoding.add_argument("--max-new-tokens", type=_positive)
    decoding.add_argument("--seed", type=int, default=0)
    decoding.add_argument("--dtype")
    decoding.add_argument("--device")

    command = commands.add_parser("eval", parents=[decoding], help="score a policy or a plain model on a task")
    command.set_defaults(act=_eval)
    command.add_argument("model", help="a run folder, a policy or a plain model")
    command.add_argument("--task", required=True, help="science, tools, safety, or one of your profile's")
    command.add_argument("--out", type=Path, required=True, help="a new folder for results and raw completions")
    command.add_argument("--profile", default="small", help="whose test sets and rewards to use (small)")
    command.add_argument("--recipe", help="whose rewards and reply style to use; by default the task's last")
    command.add_argument("--data", type=Path, help=data_help)
    command.add_argument("--sets", nargs="+")
    command.add_argument("--limit", type=_positive, help="rows per test set")
    command.add_argument("--weights")
    command.add_argument("--gamma", type=float)

    command = commands.add_parser(
        "tune", parents=[decoding], help="choose weights for a goal and save them as a preset"
    )
    command.set_defaults(act=_tune)
    command.add_argument("policy")
    command.add_argument("--maximize", help="a reward's name; by default the mean of all")
    command.add_argument("--require", action="append", help='such as "format>=0.95"; may be repeated')
    command.add_argument("--name", default="tuned", help="the preset to add or replace (tuned)")
    command.add_argument("--no-save", action="store_true")
    command.add_argument("--budget", type=_positive, help="rollouts in all, confirmation included (512)")
    command.add_argument("--dataset", help="by default the run's prompts")
    command.add_argument("--prompt-column", default="prompt")
    command.add_argument("--reward", action="append", help="name=file.py:function; by default the run's rewards")
    command.add_argument("--plot", type=Path, help="by default pareto.png in the policy's folder")

    kinds = commands.add_parser("speed", help="time decoding or training").add_subparsers(dest="kind", required=True)
    for name, about in (
        ("decode", "beside transformers"),
        ("train", "beside TRL"),
        ("scaling", "by rewards and length"),
    ):
        command = kinds.add_parser(name, help=about)
        command.set_defaults(act=_speed)
        command.add_argument("--model", help=model_help)
        command.add_argument("--dtype")
        if name == "decode":
            command.add_argument("--device")
            command.add_argument("--compile", action=argparse.BooleanOptionalAction)
            counts = ["batch-size", "new-tokens", "repeats"]
        else:
            command.add_argument("--lora-rank", type=int)
            command.add_argument("--gradient-checkpointing", action="store_true")
            counts = ["completion-tokens", "prompts", "generations", "rewards", "steps"]
        for flag in ("prompt-tokens", *counts):
            command.add_argument(f"--{flag}", type=_positive)

    command = commands.add_parser("demo", help="train and steer a small model")
    command.set_defaults(act=_demo)
    command.add_argument("--out", type=Path, default=Path("runs/demo"))
    command.add_argument("--model", default=DEFAULT_MODEL)
    command.add_argument("--update", choices=["branch", "frontier"])
    command.add_argument("--seed", type=int)
    command.add_argument("--max-steps", type=_positive)

    command = commands.add_parser("gpu", help="GPU checks and timings on random weights")
    command.set_defaults(act=lambda args: gpu.main(args.only))
    command.add_argument("--only", nargs="+", choices=gpu.PARTS, default=gpu.PARTS)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    args = _parser().parse_args(arguments)
    args.typed = shlex.join(["prism-bench", *arguments])
    with short_errors(RewardError, ValidationError):
        if not args.act(args):
            sys.exit(1)
