"""`prism-bench run` and `report`: the report says which cells it needs, and the harness computes them."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from transformers import AutoConfig

from prism_bench.harness.cells import Cell
from prism_bench.harness.cost import cost_of
from prism_bench.harness.profile import Profile
from prism_bench.harness.store import Store, visible_gpus, with_needs
from prism_bench.harness.study import Study
from prism_bench.report.render import write_report
from prism_bench.report.sections import build_sections
from prism_infer import PrismError
from prism_infer.internal import blame, check_unused, summary
from prism_rewards.internal import is_model_id
from prism_train import load_table


def select(
    profile: Profile, tables: Sequence[str] | None, methods: Sequence[str] | None, seeds: Sequence[int] | None
) -> Profile:
    """What is given holds for every task."""
    chosen = {name: list(dict.fromkeys(given)) for name, given in (("methods", methods), ("seeds", seeds)) if given}
    fields: dict[str, Any] = profile.model_dump() | chosen | {"tables": list(tables or profile.tables)}
    overruled = dict.fromkeys([*chosen, "steering_seeds"] if seeds else chosen)
    fields["tasks"] = {name: task | overruled for name, task in fields["tasks"].items()}
    with blame("cannot run that selection"):
        return Profile.model_validate(fields)


def plan(profile: Profile, store: Store, data: Path | None) -> Study:
    """A study that has recorded the cells of every selected table."""
    study = Study(profile, store, data)
    build_sections(study)
    return study


def _access_problems(cells: Sequence[Cell]) -> dict[str, str | None]:
    specs = [spec for cell in cells for spec in cell.spec.get("rewards", {}).values()]
    uses = [spec["use"] if isinstance(spec, dict) else spec for spec in specs]
    models = {cell.model for cell in cells if isinstance(cell.model, str) and cell.kind != "speed"}
    sources = {
        json.dumps([c.spec["data"][key] for key in ("dataset", "args", "prompt_column")])
        for c in cells
        if "data" in c.spec
    }
    problems: dict[str, str | None] = {}
    for name in [*sorted(models | set(filter(is_model_id, uses))), *sorted(sources)]:
        try:
            if name in sources:
                dataset, args, column = json.loads(name)
                name = f"{dataset} {args or ''}".strip()
                load_table(dataset, prompt_column=column, **args)
            else:
                AutoConfig.from_pretrained(name)
            problems[name] = None
        except (OSError, ValueError) as error:
            problems[name] = summary(error)
    return problems


def dry_run(profile: Profile, store: Store, data: Path | None) -> bool:
    """Print what would be computed, and whether every model and data set can be reached."""
    study = plan(profile, store, data)
    cells = with_needs(study.tuning_cells + study.cells)
    for cell in cells:
        if cell.kind != "eval":
            print(f"{'cached' if store.result(cell) else 'to run':8}{cell.name:24}{cell.label}")
    print(", ".join(f"{count} {kind} cells" for kind, count in Counter(cell.kind for cell in cells).items()))
    print(
        f"Training starts with: python -m {' '.join(profile.launcher)}"
        if profile.launcher
        else "Training runs in one process."
    )
    left = [cell for cell in cells if store.result(cell) is None]
    print(f"Training runs left: {sum(cell.trains for cell in left)}.\n{cost_of(left)}")
    problems = _access_problems(cells)
    for name, problem in problems.items():
        print(f"ok       {name}" if problem is None else f"MISSING  {name}: {problem}")
    return not any(problems.values())


def _train(profile: Profile, store: Store, cells: Sequence[Cell], stage: str = "") -> None:
    """And calibrate. Training may take every GPU. Runs with branches are the longest, so they start first."""
    models = [cell for cell in with_needs(cells) if cell.kind not in ("eval", "speed")]
    models.sort(key=lambda cell: cell.spec.get("config", {}).get("method") != "prism")
    store.run(models, workers=profile.workers, launcher=profile.launcher, title=f"{stage}training")


def _evaluate(profile: Profile, store: Store, cells: Sequence[Cell], stage: str = "") -> None:
    """Each GPU evaluates on its own, and then speed is timed on a quiet machine."""
    evaluations = [cell for cell in cells if cell.kind == "eval"]
    if len(gpus := visible_gpus()) > 1:
        on_gpus = [cell for cell in evaluations if cell.spec["loading"]["device"] != "cpu"]
        store.run(on_gpus, workers=1, gpus=gpus, title=f"{stage}evaluation")
    store.run(evaluations, workers=profile.workers, title=f"{stage}evaluation")
    store.run(cells, workers=1, title="speed")


def run(profile: Profile, store: Store, data: Path | None, command: str, *, compute: bool = True) -> list[str]:
    """Tune, train at the tuned rates, evaluate at the calibrated strengths, and report. Returns the failures."""
    study = plan(profile, store, data)
    if not (store.path / "cells").is_dir():
        check_unused(store.path)
    (store.path / "cells").mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(store.path / ".lock", timeout=0):
            if compute:
                _train(profile, store, study.tuning_cells, "tuning: ")
                _evaluate(profile, store, study.tuning_cells, "tuning: ")
                _train(profile, store, plan(profile, store, data).cells)
                _evaluate(profile, store, plan(profile, store, data).cells)
            study = Study(profile, store, data)
            sections = build_sections(study)
            failures = sorted(
                {failure for cell in study.tuning_cells + study.cells if (failure := store.failure(cell))}
            )
            write_report(store.path, profile.about, command, sections, failures)
    except Timeout:
        raise PrismError(f"another benchmark is running in {store.path}; wait for it or change --out") from None
    return failures
