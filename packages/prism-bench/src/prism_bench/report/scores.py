"""Each task's table at the default weights, and the paper's ablations."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from prism_bench.harness.measured import Grid, metric
from prism_bench.harness.methods import BASE, METHODS
from prism_bench.harness.study import Study
from prism_bench.harness.tasks import Variant
from prism_bench.report.document import Section, paper_tables
from prism_bench.report.findings import COST_HEADER, Findings, against, cost, sentence

ABLATIONS: dict[str, tuple[str, dict[str, dict[str, Any]]]] = {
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


def metric_names(study: Study, grids: Sequence[Grid]) -> list[str]:
    """The task's own, as its first result has them."""
    results = (study.store.result(cell) for grid in grids for row in grid.values() for cell in row)
    names: Iterable[str] = next((result["metrics"] for result in results if result and "metrics" in result), [])
    return [name for name in names if not name.startswith("rewards/")]


def _table(
    study: Study,
    caption: str,
    rows: Mapping[str, Variant],
    anchor: str,
    *,
    sets: Sequence[str] | None = None,
    metrics: Sequence[str] = (),
    seeds: Sequence[int] | None = None,
    with_cost: bool = True,
) -> Findings:
    """A column for each metric, as the mean over the test sets, and the score's difference from the anchor's."""
    store, score = study.store, study.task(rows[anchor].task).score
    grids = {title: study.tests(variant, sets, seeds=seeds) for title, variant in rows.items()}
    names = metrics or metric_names(study, list(grids.values())) or [score]
    differences = against(anchor, {title: metric(store, grid, score) for title, grid in grids.items()})
    if sets and (result := store.result(next(iter(grids[anchor].values()))[0])):
        overlong = f" ({result['overlong']} overlong prompts left out)" if result["overlong"] else ""
        caption += f", n = {result['n']}{overlong}"
    lines = []
    for title, variant in rows.items():
        line = [title, *(metric(store, grids[title], name) for name in names), differences.get(title, "")]
        if with_cost:
            line += [""] * 3 if variant.method == BASE else _price(study, variant, list(grids[title]))
        lines.append(line)
    header = ["Method", *names, f"{score} − {anchor}'s", *([*COST_HEADER, "Learning rate"] if with_cost else [])]
    return Findings(caption, header, lines, sentence(score, f"{anchor}'s", differences))


def _price(study: Study, variant: Variant, seeds: Sequence[int]) -> list[Any]:
    runs = {seed: [study.run(variant, seed)] for seed in seeds}
    return [*cost(study.store, runs), f"{runs[seeds[0]][0].spec['config']['learning_rate']:.2g}"]


def task_table(name: str, study: Study) -> Section:
    task, tables = study.task(name), []
    methods = [METHODS[key] for key in study.methods(name) if METHODS[key].is_own_run] or [METHODS[BASE]]
    anchor = (METHODS["gdpo"] if METHODS["gdpo"] in methods else methods[0]).title
    for recipe in task.recipes:
        model, several = study.recipe(name, recipe).model, len(task.tests) > 1
        rows = {method.title: study.row(name, recipe, method.trained) for method in methods}
        tables += [
            _table(study, f"{model} on {test}", rows, anchor, sets=[test], with_cost=not several) for test in task.tests
        ]
        if several:
            tables.append(_table(study, f"{model}, overall", rows, anchor, metrics=task.overall or [task.score]))
    note = f"Seeds: {', '.join(map(str, study.seeds(name)))}."
    return Section(task.title, note, tables, paper=paper_tables(task.table))


def ablation_table(key: str, study: Study) -> Section:
    (title, ablations), anchor, seeds = ABLATIONS[key], METHODS["prism"].title, study.ablation_seeds("tools")
    rows = {
        name: study.row("tools", study.last_recipe("tools"), "prism", settings)
        for name, settings in {anchor: {}, **ablations}.items()
    }
    table = _table(study, "Tool use, mean of the test sets", rows, anchor, seeds=seeds)
    return Section(title, f"Seeds: {', '.join(map(str, seeds))}.", [table], paper=paper_tables(key))
