import numpy as np
import pytest

from prism_infer import Policy, PrismError
from prism_train import tune
from prism_train.cli import main
from prism_train.jobs.tuning.goal import Goal
from prism_train.jobs.tuning.search import make_candidates, search
from prism_train.jobs.tuning.tune import _split
from runs import train
from tiny import make_policy


@pytest.mark.parametrize("seed", range(3))
def test_search_finds_a_constrained_optimum_within_its_budget(seed):
    rng, asked = np.random.default_rng(seed), []

    def roll(pairs):
        asked.extend(pairs)
        scores = np.sqrt([list(preset.weights.values()) for _, preset in pairs]) + rng.normal(0, 0.15, (len(pairs), 3))
        scores[::7, 2] = np.nan
        return scores

    goal, candidates = Goal("abc", "a", ["b >= 0.6"]), make_candidates(make_policy(rewards="abc").config)
    outcome = search(candidates, goal, roll, range(50), range(50, 150), 600, seed)
    weights = outcome.preset.weights
    assert weights["b"] ** 0.5 >= 0.59 and weights["a"] ** 0.5 > 0.8 - 0.08
    assert len(asked) == outcome.rollouts == 600 and asked[-100:] == [(row, outcome.preset) for row in range(50, 150)]


def test_search_goes_between_lattice_points():
    def roll(pairs):
        return np.array([list(preset.weights.values()) for _, preset in pairs])

    goal, candidates = Goal("abc", "a", ["b >= 0.51"]), make_candidates(make_policy(rewards="abc").config)
    on_lattice = max(preset.weights["a"] for preset in candidates if preset.weights["b"] >= 0.51)
    outcome = search(candidates, goal, roll, range(50), range(50, 150), 600, 0)
    assert outcome.meets_goal and outcome.preset.weights["a"] > on_lattice + 0.03


def test_confirmation_prompts_are_fresh_and_held_out_ones_come_first():
    prompts = [*"aabbccdd", "e", "a"]
    searched, fresh = _split(prompts, 8, 2, seed=0)
    assert {prompts[row] for row in fresh} == {"e", "a"} and sorted(searched) == [2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(("maximize", "require"), [("x", []), ("a", ["a"]), ("a", ["x>=1"]), ("a", ["a>=nan"])])
def test_bad_goals(maximize, require):
    with pytest.raises(PrismError, match=r"choose from a, b|write it as"):
        Goal("ab", maximize, require)


def test_only_a_confirmed_choice_is_saved(base_model, tmp_path, capsys):
    train(base_model, tmp_path)
    config, command = (
        tmp_path / "policy/prism_config.json",
        ["tune", str(tmp_path), "--maximize", "low", "--budget", "64"],
    )
    before = config.read_bytes()
    with pytest.raises(SystemExit):
        main([*command, "--require", "even>=2"])
    printed = capsys.readouterr().out
    assert "Closest: --weights" in printed and "Nothing was saved" in printed and config.read_bytes() == before
    main([*command, "--require", "even<=1", "--name", "mine"])
    assert list(Policy.from_pretrained(tmp_path).config.presets) == ["mine"] and (tmp_path / "pareto.png").exists()


def test_tune_as_a_function(base_model, tmp_path):
    train(base_model, tmp_path)
    outcome = tune(tmp_path, maximize="low", require="even>=0", budget=32)
    assert outcome.meets_goal and Policy.from_pretrained(tmp_path).config.presets == {"tuned": outcome.preset}
