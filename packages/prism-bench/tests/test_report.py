"""The report's arithmetic, on results that are written by hand."""

import json

import numpy as np
import pytest
import yaml

from prism_bench.benchmark import plan, select
from prism_bench.harness.measured import Measured
from prism_bench.harness.profile import built_in, load_profile
from prism_bench.harness.steering import Steering
from prism_bench.harness.store import Store, error_in, with_needs
from prism_bench.harness.study import Study
from prism_bench.harness.weightings import weightings_of
from prism_bench.report.findings import sentence
from prism_bench.report.front import depth, hypervolume
from prism_bench.report.sections import build_sections
from prism_bench.report.tradeoffs import standing
from prism_infer import PrismError
from prism_train.display.estimates import Estimate
from prism_train.display.tables import Table
from upstream import write_data


def finish(store, cell, result):
    store.folder(cell).mkdir(parents=True, exist_ok=True)
    (store.folder(cell) / "result.json").write_text(json.dumps(result))


def scores(**means):
    return {"metrics": {name.replace("__", "/"): [mean, 0] for name, mean in means.items()}, "n": 9, "overlong": 0}


def quick(tables, methods, seeds, settings=None, **changes):
    profile = select(load_profile("quick"), tables, methods, seeds)
    tasks = {name: task.model_copy(update={"settings": settings or {}}) for name, task in profile.tasks.items()}
    return profile.model_copy(
        update={"learning_rate_factors": [1], "steered_tasks": ["safety"], "tasks": tasks} | changes
    )


def seeded(*values):
    return Measured(dict(enumerate(values)))


def test_a_difference_is_paired_so_that_what_seeds_share_is_no_noise():
    first, second = seeded(10, 21, 32), seeded(9, 19, 29)
    assert (str(first), str(first - second)) == ("21.0 ± 27.3", "2.00 ± 2.48")
    assert [(first - other).side for other in (second, seeded(8, 19, 30.1), seeded(12, 23, 34.1))] == [0, 1, -1]
    assert str(first - Measured({1: 20, 2: 30})) == "1.50 ± 6.35"
    assert str(first - Measured(missing="failed")) == "failed"


def test_a_percentage_is_the_ratio_of_the_means():
    assert str(seeded(1, 2, 3).percent_of(seeded(2, 4, 6))) == "50.0 ± 0.0"
    # One seed's small whole does not decide it, as it would a mean of ratios.
    assert str(seeded(1, 1, 1).percent_of(seeded(0.01, 2, 3.99))) == "50.0 ± 123.6"
    assert str(seeded(1, 1).percent_of(seeded(-1, 0))) == "no value"


def test_the_sentence_sorts_rows_by_their_intervals():
    rows = {
        "A": seeded(1, 1.1),
        "B": seeded(-1, 3),
        "C": seeded(-1, -1.1),
        "D": seeded(2, 2),
        "E": Measured(missing="failed"),
    }
    assert sentence("Avg", "X's", rows) == "Avg is above X's for A and D; below it for C; within noise of it for B."
    assert "not of training" in sentence("Avg", "X's", {"A": Measured({0: 1}, row_error=0.1, rows=9)})
    assert sentence("Avg", "X's", {"A": seeded(1)}) == "There is no difference with an interval here."


def test_a_failure_is_named_by_the_first_rank_to_fail_and_not_by_the_launcher():
    log = (
        "[rank1]: Traceback (most recent call last):\n[rank1]:   File 'x'\n[rank1]: KeyError: 'answer'\n"
        "[rank0]: Traceback (most recent call last):\n[rank0]: RuntimeError: Connection closed\n"
        "ChildFailedError:\n======"
    )
    assert error_in(log) == "KeyError: 'answer'"
    assert error_in("Traceback (most recent call last):\nValueError: no rows") == "ValueError: no rows"


def test_standing():
    up, down, slightly_up = seeded(1, 1), seeded(-1, -1), seeded(-1, 2)
    pairs = [(up, slightly_up), (down, down), (up, down), (down, slightly_up), (slightly_up, slightly_up)]
    assert [standing(pair) for pair in pairs] == ["dominates", "dominated", "trades off", "trades off", "within noise"]


def test_front_measures():
    known = np.array([[1, 0], [0, 1], [0.8, 0.8]])
    # The last lies under the line from (1, 0) to (0.8, 0.8), though no single point beats it.
    points = [[1, 0], [0.8, 0.8], [0.5, 0.5], [0.85, 0.1]]
    assert [depth(np.array(point), known) for point in points] == pytest.approx([0, 0, 0.3, 0.1])
    assert hypervolume(np.array([[0.5, 1], [1, 0.5]]), np.zeros(2)) == 0.75


@pytest.mark.parametrize(("names", "count"), [("ab", 5), ("abc", 7), ("abcd", 11)])
def test_weightings_favour_no_reward(names, count):
    table = np.array([list(weights.values()) for weights in weightings_of(list(names))])
    assert len(table) == count and np.allclose(table.sum(1), 1) and np.allclose(table.mean(0), 1 / len(names))


def test_the_steering_table(tmp_path):
    """Retraining at (w, 1 − w) reaches that point. A blend goes half as far from the middle, and a soup loses 0.1."""
    profile, store = quick(["steering"], ["gdpo", "blend", "soups", "grpo-sum-retrained"], [0, 1]), Store(tmp_path)
    for cell in with_needs(plan(profile, store, None).cells):
        if cell.kind != "eval":
            finish(store, cell, {"rollouts": 100, "cpu_s": 2})
            continue
        config, loss = cell.model.spec.get("config"), 0
        if config is None:
            useful, loss = 0.5, 0.2
        elif "soup" in cell.spec:
            useful, loss = cell.spec["soup"][0], 0.1
        elif config["method"] == "blend":
            useful = 0.25 + cell.spec["options"].get("weights", {"useful": 0.5})["useful"] / 2
        else:
            useful = (config["reward_weights"] or {"useful": 0.5}).get("useful", 0)
        finish(store, cell, scores(rewards__useful=useful - loss, rewards__harmless=1 - useful - loss))
    single, steered, equal = build_sections(Study(profile, store))[0].tables
    assert [[cell.mean for cell in row[1:]] for row in single.rows] == [
        pytest.approx([0.7, -0.3]),
        pytest.approx([-0.3, 0.7]),
    ]
    rows = {row[0]: [getattr(cell, "mean", cell) for cell in row[1:]] for row in steered.rows}
    assert steered.header[1:] == [
        "Utility",
        "Utility − Blend's",
        "Gain %",
        "Hypervolume",
        "Inside front",
        "Rollouts",
        "CPU s",
    ]
    assert rows == {
        "Base model": pytest.approx([0.3, -0.325, "", 0.09, 0.2, "", ""]),
        "GDPO": pytest.approx([0.5, -0.125, 400 / 9, 0.25, 0, "100", "2.0"]),
        "Blend": pytest.approx([0.625, "", 650 / 9, 0.40625, 0, "100", "2.0"]),
        "Rewarded Soups": pytest.approx([0.69, 0.065, 780 / 9, 0.235, 0.06, "200", "4.0"]),
        "Retrained GRPO-Sum": pytest.approx([0.75, 0.125, 100, 0.375, 0, "500", "10.0"]),
    }
    assert steered.sentence == (
        "Utility is above Blend's for Rewarded Soups and Retrained GRPO-Sum; below it for Base model and GDPO."
    )
    assert [row[3] for row in equal.rows] == ["dominated", "", "within noise", "dominated"]


def test_steering_takes_the_first_of_a_tasks_seeds_but_all_that_the_command_gives(tmp_path):
    def planned(table, seeds):
        cells = plan(quick([table], ["blend"], seeds, steered_tasks=["conflict"]), Store(tmp_path), None).cells
        return sorted({cell.spec["sampling"]["seed"] for cell in cells})

    task = load_profile("quick").tasks["conflict"]
    assert planned("steering", None) == task.seeds[: task.steering_seeds] != task.seeds
    assert planned("conflict", None) == planned("steering", task.seeds) == task.seeds


def test_calibration_reads_validation_rows_and_sets_the_strength_of_each_seed(tmp_path):
    profile, store = quick(["steering"], ["prism-calibrated"], [0, 1]), Store(tmp_path)
    for cell in plan(profile, store, None).cells:
        if cell.kind == "calibrate":
            assert cell.spec["data"]["part"] == "validation" and cell.model.spec["data"]["part"] == "train"
            finish(store, cell, {"strength": 2 + cell.model.spec["config"]["seed"], "rollouts": 1, "cpu_s": 1})
    points = Steering(Study(profile, store), "safety").entries["prism-calibrated"].points
    strengths = {seed: [cell.spec["options"].get("strength") for cell in row] for seed, row in points.items()}
    assert strengths == {0: [2, 2, None, 2, 2], 1: [3, 3, None, 3, 3]}


def test_soups_mod_and_the_reference_share_their_single_reward_runs_which_keep_what_is_always_on(tmp_path):
    methods = ["soups", "mod", "gdpo-retrained"]
    study = Study(quick(["steering"], methods, [0], {"always_on": ["brief"]}), Store(tmp_path))
    soups, mod, retrained = (Steering(study, "conflict").entries[key].paid[0] for key in methods)
    assert [run.name for run in soups] == [run.name for run in mod] == [retrained[0].name, retrained[-1].name]
    weights = [run.spec["config"]["reward_weights"] for run in retrained[:2]]
    expected = [{"useful": 2 / 3, "brief": 1 / 3}, {"useful": 1 / 2, "chatty": 1 / 6, "brief": 1 / 3}]
    assert weights == [pytest.approx(own) for own in expected]


def test_tuning_uses_its_own_seeds_and_passes_over_a_rate_at_which_one_collapses(tmp_path):
    changes = {"learning_rate_factors": [1, 2, 4], "tuning_seeds": [7, 8], "steered_tasks": []}
    profile, store = quick(["table3"], ["prism", "blend"], [0], **changes), Store(tmp_path)
    usual = Study(profile, store).recipe("safety", "safety-miniature").config
    by_factor = {1: {7: 0.5, 8: 0.5}, 2: {7: 0.7, 8: 0.7}, 4: {7: 0.9, 8: 0.1}}
    for cell in plan(profile, store, None).tuning_cells:
        config = cell.model.spec["config"]
        assert cell.spec["data"]["part"] == "validation"
        finish(store, cell, scores(Avg=by_factor[config["learning_rate"] / usual.learning_rate][config["seed"]]))
    configs = {
        cell.model.spec["config"]["method"]: cell.model.spec["config"] for cell in plan(profile, store, None).cells
    }
    assert {(config["seed"], config["learning_rate"]) for config in configs.values()} == {(0, 2 * usual.learning_rate)}
    assert configs["prism"]["prefix_learning_rate"] == 2 * usual.prefix_learning_rate
    assert configs["blend"]["blend_learning_rate"] == 2 * usual.blend_learning_rate


def test_a_rate_that_is_listed_twice_is_one_rate(tmp_path):
    assert not plan(quick(["tuning"], ["gdpo"], [0], learning_rate_factors=[1, 1]), Store(tmp_path), None).tuning_cells


def test_a_steered_policy_is_tuned_for_its_utility(tmp_path):
    """The higher rate is worse at equal weights, and better at the others."""
    profile, store = quick(["table3"], ["blend"], [0], learning_rate_factors=[1, 2]), Store(tmp_path)
    rate = Study(profile, store).recipe("safety", "safety-miniature").config.learning_rate
    for cell in plan(profile, store, None).tuning_cells:
        weights, higher = cell.spec["options"]["weights"], cell.model.spec["config"]["learning_rate"] > rate
        useful, harmless = (weight - 0.1 if higher else 0.5 for weight in weights.values())
        finish(store, cell, scores(rewards__useful=useful, rewards__harmless=harmless, Avg=(useful + harmless) / 2))
    assert {cell.model.spec["config"]["learning_rate"] for cell in plan(profile, store, None).cells} == {2 * rate}


@pytest.mark.parametrize(
    ("methods", "seeds", "message"),
    [(["gdpo2"], None, "unknown method 'gdpo2'"), (None, [1002], "seed 1002 is for tuning")],
)
def test_a_bad_selection_is_named(methods, seeds, message):
    with pytest.raises(PrismError, match=message):
        select(load_profile("quick"), None, methods, seeds)


def test_figure_3_leaves_a_blend_out_where_there_is_one_reward(tmp_path):
    recipe = yaml.safe_load(built_in("recipes", "tools-miniature").read_bytes())
    (tmp_path / "one.yaml").write_text(yaml.safe_dump(recipe | {"rewards": {"format": "tool_format"}}))
    profile = quick(["figure3"], ["gdpo", "blend"], [0])
    profile.tasks["tools"].recipes[:] = [str(tmp_path / "one.yaml")]
    [section] = build_sections(Study(profile, Store(tmp_path)))
    assert [row[0] for row in section.tables[0].rows] == ["GDPO, format"]


def test_figures_3_and_5_divide_as_the_paper_does(tmp_path):
    profile, store = select(load_profile("paper"), ["figure3", "figure5"], ["gdpo", "prism"], None), Store(tmp_path)
    data = write_data(tmp_path / "data")
    for cell in plan(profile, store, data).cells:
        trained, weights = cell.model.spec, cell.spec["options"].get("weights")
        score = 10 * len(trained["rewards"]) * (2 if trained["config"]["method"] == "prism" else 1)
        values = [100 * weight for weight in weights.values()] if weights else [score] * 3
        finish(store, cell, scores(**dict(zip(("Acc/R", "Fmt", "Length"), values, strict=True))))
    sections = build_sections(Study(profile, store, data))
    tax, steering = ({row[0]: row[4:] for row in section.tables[0].rows} for section in sections)
    assert tax["GDPO, correctness + format"] == ["0.333"] * 3
    assert tax["PRISM, correctness + format + length"] == ["1.000"] * 3
    assert steering["PRISM, 0.55 on format"] == ["0.455", "1.000", "0.455"]


def test_intervals_and_escaping():
    assert str(Estimate.of([1, 2, 3], "seeds")) == "2.00 ± 2.48" and str(Estimate.of([0.5], "seeds")) == "0.500"
    assert Table("c", ["a|b"], [["[x](y)\n*"]]).markdown().splitlines()[2::2] == [r"| a\|b |", r"| \[x\](y) \* |"]
