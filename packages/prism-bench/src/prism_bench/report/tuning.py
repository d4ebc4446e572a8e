"""What each kind of run scored on the validation rows at each learning rate."""

from prism_bench.harness.methods import BASE, METHODS, title_of
from prism_bench.harness.study import Study
from prism_bench.harness.tasks import Variant
from prism_bench.report.document import Section
from prism_bench.report.findings import Findings, sentence

_NOTE = (
    "Each column multiplies the recipe's rates. A steered policy is scored by its utility, a run on one reward by that "
    "reward, and the others by the task's score."
)


def _table(study: Study, task: str, recipe: str) -> Findings:
    methods = [METHODS[key] for key in study.methods(task)]
    steered = task in study.profile.steered_tasks and recipe == study.last_recipe(task)
    kinds = dict.fromkeys(m.trained for m in methods if m.trained != BASE and (steered or m.is_own_run))
    rows, margins = [], {}
    for kind in kinds:
        chosen, scores = study.rate_factor(Variant(task, recipe, kind)), study.tuning[task, recipe, kind]
        rows.append([title_of(kind), *scores.values(), f"× {chosen:g}"])
        next_best = max((score for factor, score in scores.items() if factor != chosen), key=lambda score: score.mean)
        margins[title_of(kind)] = scores[chosen] - next_best
    header = ["Run", *(f"× {factor:g}" for factor in study.profile.learning_rate_factors), "Chosen"]
    return Findings(f"{task}: {recipe}", header, rows, sentence("The chosen rate's score", "the next best", margins))


def tuning(study: Study) -> Section:
    recipes = [(task, recipe) for task, own in study.profile.tasks.items() if own.tuned for recipe in own.recipes]
    if not study.profile.tunes:
        return Section("Tuning", "This profile tries one rate.", [])
    seeds = ", ".join(map(str, study.profile.tuning_seeds))
    return Section("Tuning", f"{_NOTE} Seeds: {seeds}.", [_table(study, *pair) for pair in recipes])
