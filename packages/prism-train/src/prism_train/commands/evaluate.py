"""`prism-train eval`."""

from collections.abc import Sequence

from prism_infer.internal import Parser, Weights, given, parse_weights
from prism_train.commands.flags import add_trial_flags, trial_options
from prism_train.display.tables import Table


def evaluate(arguments: Sequence[str]) -> None:
    parser = Parser(prog="prism-train eval", description="Score runs, policies and plain models side by side.")
    parser.add_argument("policies", nargs="+", help="Run folders, policies or plain models, local or on the hub.")
    parser.add_argument("--weights", action="append", help="name=0.7,other=0.3 or a preset; may be repeated.")
    parser.add_argument("--gamma", type=float)
    parser.add_argument("--strength", type=float, help="By default each preset's or policy's own.")
    parser.add_argument("--samples", type=int, default=1, help="Replies per prompt.")
    parser.add_argument("--limit", type=int, help="Use a seeded sample of this many prompts.")
    parser.add_argument("--out", help="A new folder for the results and every reply.")
    add_trial_flags(parser, dataset_help="By default the runs' held-out prompts.")
    flags = parser.read(arguments)
    weights = [parse_weights(text) for text in flags["weights"] or [None]]

    from prism_train.jobs import evaluate as job

    options = given(flags, "gamma", "strength", "samples", "limit", "out") | trial_options(
        flags, ("test", "validation")
    )
    results = job.evaluate(flags["policies"], weights=weights, **options)
    names, labels = list(results[0].rewards), [_label(result.policy, result.weights) for result in results]
    rows = [
        [label, *(value or "no score" for value in result.rewards.values()), result.length]
        for label, result in zip(labels, results, strict=True)
    ]
    Table(f"Means over {results[0].length.count} prompts, ± 95%", ["Policy", *names, "Tokens"], rows).show()
    if len(results) > 1:
        rows = [
            [label, *(value or "no score" for value in result.gains.values())]
            for label, result in zip(labels[1:], results[1:], strict=True)
        ]
        Table(f"Minus {labels[0]}, prompt by prompt", ["Policy", *names], rows).show()


def _label(policy: str, weights: Weights) -> str:
    if weights is None:
        return policy
    text = weights if isinstance(weights, str) else ",".join(f"{name}={value:g}" for name, value in weights.items())
    return f"{policy} at {text}"
