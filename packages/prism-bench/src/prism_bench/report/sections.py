"""The report's sections, in their order."""

from collections.abc import Callable
from functools import partial

from prism_bench.harness.study import Study
from prism_bench.report import figures
from prism_bench.report.document import Section, paper_tables
from prism_bench.report.findings import Findings
from prism_bench.report.pareto import pareto
from prism_bench.report.scores import ABLATIONS, ablation_table, task_table
from prism_bench.report.tradeoffs import steering
from prism_bench.report.tuning import tuning
from prism_bench.speed.decode import decoding_table
from prism_infer import PrismError


def _speed_table(study: Study) -> Section:
    options = dict(study.profile.speed)
    model = options.pop("model", None) or study.base("tools", study.last_recipe("tools"))
    cell = study.cell("speed", "decoding speed", {"options": options}, model)
    study.cells.append(cell)
    if result := study.store.result(cell):
        own = decoding_table(result)
        table = Findings(own.caption, own.header, own.rows, "These are medians of one run, so they have no interval.")
    else:
        table = Findings("Decoding", ["Result"], [["failed" if study.store.failure(cell) else "not run"]])
    return Section("Table 9: decoding speed", "", [table], paper=paper_tables("table9"))


def build_sections(study: Study) -> list[Section]:
    builders: dict[str, Callable[[Study], Section]] = {
        **{task.table or name: partial(task_table, name) for name, task in study.profile.tasks.items()},
        "steering": steering,
        "pareto": pareto,
        **{key: partial(ablation_table, key) for key in ABLATIONS},
        "table9": _speed_table,
        "figure3": figures.alignment_tax,
        "figure4": figures.training_curves,
        "figure5": figures.controllability,
        "tuning": tuning,
    }
    if unknown := set(study.profile.tables) - builders.keys():
        raise PrismError(f"unknown table {min(unknown)!r}; choose from {', '.join(builders)}")
    return [build(study) for key, build in builders.items() if key in study.profile.tables]
