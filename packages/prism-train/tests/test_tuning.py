import numpy as np
import pytest

from prism_infer import Policy, PrismError
from prism_infer.policy.storage import read_config
from prism_train import calibrate, tune
from prism_train.cli import main
from prism_train.display.estimates import Estimate
from prism_train.jobs.tuning.calibrate import End, largest_strength
from prism_train.jobs.tuning.goal import Goal
from prism_train.jobs.tuning.search import search
from prism_train.jobs.tuning.space import Space
from prism_train.jobs.tuning.tune import _split
from runs import DATA, low, train
from tiny import make_policy, save_model


@pytest.mark.parametrize("seed", range(3))
def test_search_finds_a_constrained_optimum_within_its_budget(seed):
    rng, asked = np.random.default_rng(seed), []

    def roll(pairs):
        asked.extend(pairs)
        scores = np.sqrt([list(preset.weights.values()) for _, preset in pairs]) + rng.normal(0, 0.15, (len(pairs), 3))
        scores[::7, 2] = np.nan
        return scores

    goal, space = Goal("abc", "a", ["b >= 0.6"]), Space(make_policy(rewards="abc").config, max_strength=1)
    outcome = search(space, goal, roll, range(50), range(50, 150), 600, seed)
    weights = outcome.preset.weights
    assert weights["b"] ** 0.5 >= 0.59 and weights["a"] ** 0.5 > 0.8 - 0.08
    assert len(asked) == outcome.rollouts == 600 and asked[-100:] == [(row, outcome.preset) for row in range(50, 150)]


def test_search_goes_between_lattice_points():
    def roll(pairs):
        return np.array([list(preset.weights.values()) for _, preset in pairs])

    goal, space = Goal("abc", "a", ["b >= 0.51"]), Space(make_policy(rewards="abc").config, max_strength=1)
    on_lattice = max(preset.weights["a"] for preset in space.candidates() if preset.weights["b"] >= 0.51)
    outcome = search(space, goal, roll, range(50), range(50, 150), 600, 0)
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


@pytest.mark.parametrize("seed", range(3))
def test_search_finds_an_optimum_that_only_strength_reaches(seed):
    config, rng = make_policy().config, np.random.default_rng(seed)

    def roll(pairs):
        stretched = np.array([config.stretched(preset.weights, preset.strength) for _, preset in pairs])
        return -np.square(stretched - 1.75) + rng.normal(0, 0.1, stretched.shape)

    preset = search(Space(config), Goal("ab", "a", []), roll, range(50), range(50, 100), 400, seed).preset
    assert preset.weights == {"a": 1, "b": 0} and preset.strength == pytest.approx(2.5, abs=0.5)


def test_zooming_keeps_each_candidate_at_its_place_under_unequal_default_weights():
    config = make_policy(rewards="abc").config.model_copy(update={"default_weights": {"a": 0.8, "b": 0.2, "c": 0.0}})
    space = Space(config, 4)
    candidates = space.candidates()
    places = np.array([space.place(preset) for preset in candidates])
    zoomed = np.array([space.place(preset) for preset in space.zoom(candidates, candidates[-1])])
    for wanted in 0.25 * places + 0.75 * places[-1]:
        assert np.abs(zoomed - wanted).max(1).min() < 3e-3
    assert max(preset.strength for preset in candidates) == 4


@pytest.mark.parametrize(
    ("gains", "strength", "tries"),
    [
        ({"a": {2: 0.2, 3: 0.3, 4: 0.4}, "b": {2: 0.2, 3: 0.3, 4: -0.1}}, 3, 4),
        ({"a": {2: 0.2, 3: 0.3, 4: 0.4}, "b": {2: 0.2, 3: 0.05, 4: 0.09}}, 2, 5),  # within their intervals
        ({"a": {2: 0.0, 3: 0.0, 4: 0.0}, "b": {2: 0.2, 3: 0.3, 4: 0.4}}, 1, 3),
    ],
)
def test_calibration_takes_the_largest_strength_at_which_every_reward_gains(gains, strength, tries):
    result = largest_strength(
        "ab", [2, 3, 4], lambda name, s: End(name, s, Estimate(gains[name][s], 0.1, "rows", 9), 0, "")
    )
    assert (result.strength, len(result.tried)) == (strength, tries)


def test_calibration_is_saved_and_widens_the_steering(tmp_path, capsys):
    model = save_model(tmp_path / "model", initializer_range=0.4, num_hidden_layers=1)
    (tmp_path / "r.py").write_text("def high(completion_ids, **_):\n  return [ids[0] >= 130 for ids in completion_ids]")
    settings = {"max_steps": 40, "num_generations": 16, "max_completion_length": 1, "prefix_learning_rate": 0.1}
    run, rewards = tmp_path / "run", {"low": low, "high": f"{tmp_path}/r.py:high"}
    train(model, run, rewards=rewards, eval_dataset=DATA.select(list(range(5)) * 12), learning_rate=1e-4, **settings)

    def width():
        policy, prompts = Policy.from_pretrained(run), list(DATA["prompt"]) * 40
        ends = [
            policy.generate(prompts, {"low": w, "high": 1 - w}, max_new_tokens=1, temperature=1, seed=1) for w in (0, 1)
        ]
        return np.diff([np.mean(low([reply.token_ids for reply in replies])) for replies in ends]).item()

    before, found = width(), calibrate(run, budget=2000, save=False).strength
    assert found > 1 and read_config(run / "policy").strength == 1
    main(["tune", str(run), "--calibrate", "--budget", "2000"])
    assert read_config(run / "policy").strength == found and f"strength is {found:g}" in capsys.readouterr().out
    assert width() > before + 0.1


def test_calibration_never_falls_back_to_the_training_prompts(base_model, tmp_path):
    train(base_model, tmp_path, max_steps=1)
    with pytest.raises(PrismError, match="held-out prompts"):
        calibrate(tmp_path)
