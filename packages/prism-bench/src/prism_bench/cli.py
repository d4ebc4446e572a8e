"""The `prism-bench` command. Each subcommand checks its flags first, and imports torch only then."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jsonargparse.typing import PositiveInt
from pydantic import ValidationError

from prism_bench.harness.profile import built_in, load_profile
from prism_bench.speed.sizes import DEFAULT_MODEL, GPU_PARTS, SHAPES, Sizes
from prism_infer.internal import Parser, dispatch, given, parse_weights, short_errors
from prism_rewards import RewardError

_DATA_HELP = "A folder with a subfolder per loader, such as arc_easy/; other sets come from the hub."


def _path(text: str | None) -> Path | None:
    return None if text is None else Path(text)


def _profile_flags(command: str, about: str | None) -> Parser:
    parser = Parser(prog=f"prism-bench {command}", description=about)
    parser.add_argument("--profile", default="quick", help="quick, small, small-tuning, paper or a YAML file.")
    parser.add_argument("--data", help=_DATA_HELP)
    parser.add_argument("--out", help="By default runs/bench/PROFILE.")
    parser.add_argument(
        "--tables", nargs="+", help="table1 to table5, table9, figure3 to figure5, steering, pareto, tuning, or a task."
    )
    parser.add_argument("--methods", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int)
    return parser


def _run_profile(command: str, flags: dict[str, Any], arguments: Sequence[str]) -> None:
    whole = load_profile(flags["profile"])

    from prism_bench import benchmark
    from prism_bench.harness.store import Store

    profile, data = benchmark.select(whole, flags["tables"], flags["methods"], flags["seeds"]), _path(flags["data"])
    store = Store(_path(flags["out"]) or Path("runs/bench") / built_in("profiles", flags["profile"]).stem)
    if flags.get("dry_run"):
        passed = benchmark.dry_run(profile, store, data)
    else:
        typed = shlex.join(["prism-bench", command, *arguments])
        failures = benchmark.run(profile, store, data, typed, compute=command == "run")
        for failure in failures:
            print(f"failed: {failure}", file=sys.stderr)
        print(f"{store.computed} cells computed. The report is {store.path / 'report.html'}")
        passed = not failures
    if not passed:
        sys.exit(1)


def _run(arguments: Sequence[str]) -> None:
    """Run a profile and write its report."""
    parser = _profile_flags("run", _run.__doc__)
    parser.add_argument("--dry_run", action="store_true", help="Print the plan, and check access to models and data.")
    _run_profile("run", parser.read(arguments), arguments)


def _report(arguments: Sequence[str]) -> None:
    """Write the report from finished cells."""
    _run_profile("report", _profile_flags("report", _report.__doc__).read(arguments), arguments)


def _eval(arguments: Sequence[str]) -> None:
    """Score a policy or a plain model on a task's test sets."""
    parser = Parser(prog="prism-bench eval", description=_eval.__doc__)
    parser.add_argument("model", help="A run folder, a policy or a plain model.")
    parser.add_argument("--task", required=True, help="science, tools, safety, or one of your profile's.")
    parser.add_argument("--out", required=True, help="A new folder for results and raw completions.")
    parser.add_argument("--profile", default="small", help="Whose test sets and rewards to use.")
    parser.add_argument("--recipe", help="Whose rewards and reply style to use; by default the task's last.")
    parser.add_argument("--data", help=_DATA_HELP)
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--limit", type=PositiveInt, help="Rows per test set.")
    parser.add_argument("--weights")
    parser.add_argument("--gamma", type=float)
    parser.add_argument("--strength", type=float)
    parser.add_argument("--temperature", type=float)
    parser.add_argument("--max_new_tokens", type=PositiveInt)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype")
    parser.add_argument("--device")
    flags = parser.read(arguments)

    from prism_bench.harness.score import score_on_task
    from prism_bench.harness.store import Store
    from prism_bench.harness.study import Study

    score_on_task(
        Study(load_profile(flags["profile"]), Store(Path(flags["out"])), _path(flags["data"])),
        flags["model"],
        flags["task"],
        recipe_name=flags["recipe"],
        sets=flags["sets"],
        limit=flags["limit"],
        weights=parse_weights(flags["weights"]),
        gamma=flags["gamma"],
        strength=flags["strength"],
        sampling_changes=given(flags, "max_new_tokens", "temperature", "seed"),
        load_options=given(flags, "dtype", "device"),
        command=shlex.join(["prism-bench", "eval", *arguments]),
    )


def _speed_flags(kind: str, about: str | None, *counts: str) -> Parser:
    parser = Parser(prog=f"prism-bench speed {kind}", description=about)
    parser.add_argument("--model", help=f"A hub id, a folder, or one of {', '.join(SHAPES)}.")
    parser.add_argument("--dtype")
    for name in ("prompt_tokens", *counts):
        parser.add_argument(f"--{name}", type=PositiveInt)
    return parser


def _speed_decode(arguments: Sequence[str]) -> None:
    """Time decoding beside transformers."""
    parser = _speed_flags("decode", _speed_decode.__doc__, "batch_size", "new_tokens", "repeats")
    parser.add_argument("--device")
    flags = parser.read(arguments)

    from prism_bench import machine
    from prism_bench.speed import decode

    print(machine.describe(), flush=True)
    decode.decoding_table(decode.measure_decoding(**given(flags, *flags))).show()


def _training_sizes(kind: str, about: str | None, arguments: Sequence[str]) -> Sizes:
    parser = _speed_flags(kind, about, "completion_tokens", "prompts", "generations", "rewards", "steps")
    parser.add_argument("--lora_rank", type=int)
    parser.add_argument("--gradient_checkpointing", action="store_true")
    flags = parser.read(arguments)
    return Sizes(**given(flags, *flags))


def _speed_train(arguments: Sequence[str]) -> None:
    """Time a training step beside TRL's."""
    sizes = _training_sizes("train", _speed_train.__doc__, arguments)

    from prism_bench import machine
    from prism_bench.speed.train import against_trl

    print(machine.describe(), flush=True)
    against_trl(sizes).show()


def _speed_scaling(arguments: Sequence[str]) -> None:
    """Time a training step with more rewards and longer completions."""
    sizes = _training_sizes("scaling", _speed_scaling.__doc__, arguments)

    from prism_bench import machine
    from prism_bench.speed.train import scaling

    print(machine.describe(), flush=True)
    scaling(sizes).show()


def _speed_blend(arguments: Sequence[str]) -> None:
    """Time a blend's training and decoding steps beside GDPO's."""
    sizes = _training_sizes("blend", _speed_blend.__doc__, arguments)

    from prism_bench import machine
    from prism_bench.speed import blend

    print(machine.describe(), flush=True)
    blend.decoding_table(sizes).show()
    blend.training_table(sizes).show()


def _speed(arguments: Sequence[str]) -> None:
    """Time decoding or training."""
    kinds = {"decode": _speed_decode, "train": _speed_train, "scaling": _speed_scaling, "blend": _speed_blend}
    dispatch("prism-bench speed", "Time decoding or training.", kinds, arguments)


def _demo(arguments: Sequence[str]) -> None:
    """Train and steer a small model."""
    parser = Parser(prog="prism-bench demo", description=_demo.__doc__)
    parser.add_argument("--out", default="runs/demo", help="For PRISM's run. The blend's goes to OUT-blend.")
    parser.add_argument("--methods", nargs="+", choices=["prism", "blend"], help="By default both.")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--update", choices=["branch", "frontier"])
    parser.add_argument("--seed", type=int)
    parser.add_argument("--max_steps", type=int)
    flags = parser.read(arguments)

    from prism_bench.demo import run_demo

    run_demo(Path(flags["out"]), flags["model"], **given(flags, "methods", "seed", "update", "max_steps"))


def _gpu(arguments: Sequence[str]) -> None:
    """Check and time the GPU paths, on random weights."""
    parser = Parser(prog="prism-bench gpu", description=_gpu.__doc__)
    parser.add_argument("--only", nargs="+", choices=GPU_PARTS, default=list(GPU_PARTS))
    parts = parser.read(arguments)["only"]

    from prism_bench import gpu

    if not gpu.main(parts):
        sys.exit(1)


def main(argv: Sequence[str] | None = None) -> None:
    commands = {"run": _run, "report": _report, "eval": _eval, "speed": _speed, "demo": _demo, "gpu": _gpu}
    with short_errors(RewardError, ValidationError):
        dispatch("prism-bench", "The paper's tasks and tables, speed, and the demo.", commands, argv)
