"""The report's tables, and the order of its sections."""

from collections.abc import Callable
from functools import partial
from typing import Any

from prism_bench.harness.cells import Cell
from prism_bench.harness.profile import METHODS
from prism_bench.harness.study import Study, Variant
from prism_bench.report import figures, tradeoffs
from prism_bench.report.document import Section, paper_tables
from prism_bench.speed.decode import decoding_table
from prism_infer import PrismError
from prism_train.internal import Table

_ABLATIONS: dict[str, tuple[str, dict[str, dict[str, Any]]]] = {
    "table4": (
        "Table 4: policy-composition ablations",
        {
            "shared positive policy": {"shared_positive": True},
            "no negative policy": {"negative_branch": False},
            "individual-branch rollouts": {"individual_rollouts": True},
        },
    ),
    "table5": (
        "Table 5: negative-policy weightings",
        {f"{name} weighting": {"negative_weighting": name} for name in ("max", "logavgexp", "mean")},
    ),
}


def _scores(study: Study, caption: str, rows: dict[str, Variant], sets: list[str] | None) -> Table:
    """A column per metric, each the mean over the test sets."""
    grids = {title: study.tests(variant, sets) for title, variant in rows.items()}
    results = [result for grid in grids.values() for cell in grid[0] if (result := study.store.result(cell))]
    score = study.task(next(iter(rows.values())).task).score
    names = [name for name in results[0]["metrics"] if not name.startswith("rewards/")] if results else [score]
    if sets and results:
        overlong = results[0]["overlong"]
        caption += f", n = {results[0]['n']}" + (f" ({overlong} overlong prompts left out)" if overlong else "")
    return Table(
        caption,
        ["Method", *names],
        [[title, *(study.metric(grid, name) for name in names)] for title, grid in grids.items()],
    )


def _main_table(name: str, study: Study) -> Section:
    task, tables = study.task(name), []
    overall = task.overall or [task.score]
    for recipe in task.recipes:
        model = study.recipe(name, recipe).model
        rows = {METHODS[method][0]: study.row(name, recipe, method) for method in study.profile.methods}
        tables += [_scores(study, f"{model} on {test}", rows, [test]) for test in task.tests]
        rate = study.recipe(name, recipe).config.backbone_learning_rate
        summary = [
            [
                title,
                *(study.metric(study.tests(v), metric) for metric in overall),
                "" if v.method == "base" else f"{rate * study.tuned_factor(v):.2g}",
            ]
            for title, v in rows.items()
        ]
        tables.append(Table(f"{model}, overall", ["Method", *overall, "Learning rate"], summary))
    seeds = study.seeds(Variant(name, "", ""))
    return Section(task.title, f"Seeds: {', '.join(map(str, seeds))}.", tables, paper=paper_tables(task.table))


def _ablation_table(key: str, study: Study) -> Section:
    title, ablations = _ABLATIONS[key]
    rows = {
        name: study.row("tools", study.last_recipe("tools"), "prism", settings)
        for name, settings in {METHODS["prism"][0]: {}, **ablations}.items()
    }
    return Section(title, "", [_scores(study, "Tool use, mean of the test sets", rows, None)], paper=paper_tables(key))


def _speed_table(study: Study) -> Section:
    options = dict(study.profile.speed)
    model = options.pop("model", None) or study.base(study.recipe("tools", study.last_recipe("tools")))
    cell = Cell("speed", "decoding speed", options, model)
    study.cells.append(cell)
    result = study.store.result(cell)
    missing = Table("Decoding", ["Result"], [["failed" if study.store.failure(cell) else "not run"]])
    return Section(
        "Table 9: decoding speed", "", [decoding_table(result) if result else missing], paper=paper_tables("table9")
    )


def build_sections(study: Study) -> list[Section]:
    builders: dict[str, Callable[[Study], Section]] = {
        **{task.table or name: partial(_main_table, name) for name, task in study.profile.tasks.items()},
        **{key: partial(_ablation_table, key) for key in _ABLATIONS},
        "table9": _speed_table,
        "figure3": figures.alignment_tax,
        "figure4": figures.training_curves,
        "figure5": figures.controllability,
        "steering": tradeoffs.steering,
        "pareto": tradeoffs.pareto,
    }
    if unknown := set(study.profile.tables) - builders.keys():
        raise PrismError(f"unknown table {min(unknown)!r}; choose from {', '.join(builders)}")
    return [build(study) for key, build in builders.items() if key in study.profile.tables]
