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

    def roll(pairs, turn):
        asked.extend(pairs)
        scores = np.sqrt([list(preset.weights.values()) for _, preset in pairs]) + rng.normal(0, 0.15, (len(pairs), 3))
        scores[::7, 2] = np.nan
        return scores

    goal, space = Goal("abc", "a", ["b >= 0.6"]), Space(make_policy(rewards="abc").config, max_strength=1)
    outcome = search(space, goal, roll, range(50), range(50, 150), 700, seed)
    weights = outcome.preset.weights
    # Confirming b >= 0.6 on 100 prompts takes b of about 0.65, which leaves 0.76 for a.
    assert outcome.meets_goal and weights["b"] ** 0.5 >= 0.6 and weights["a"] ** 0.5 > 0.76 - 0.08
    assert len(asked) == outcome.rollouts == 700
    assert asked[-200:] == [(row, preset) for preset in (outcome.preset, space.default) for row in range(50, 150)]


def test_search_goes_between_lattice_points():
    def roll(pairs, turn):
        return np.array([list(preset.weights.values()) for _, preset in pairs])

    goal, space = Goal("abc", "a", ["b >= 0.51"]), Space(make_policy(rewards="abc").config, max_strength=1)
    on_lattice = max(preset.weights["a"] for preset in space.candidates() if preset.weights["b"] >= 0.51)
    outcome = search(space, goal, roll, range(50), range(50, 150), 600, 0)
    assert outcome.meets_goal and outcome.preset.weights["a"] > on_lattice + 0.03


def confirmed_as(goal, favourite, default, prompts=100):
    """The search is led to an end of the range. On fresh prompts, that and the default then score as given."""
    space = Space(make_policy().config, max_strength=1)

    def roll(pairs, turn):
        if pairs[0][0] < 50:
            return np.array([[preset.weights["a"], 1.0] for _, preset in pairs])
        return np.array([(default if preset == space.default else favourite)(row) for row, preset in pairs])

    return search(space, goal, roll, range(50), range(50, 50 + prompts), 400, 0)


@pytest.mark.parametrize(
    ("scores", "prompts", "met"),
    [([0.02, 0.62], 100, False), ([0.1, 0.7], 100, True), ([1, 0, 0], 100, False), ([1], 3, False), ([1], 9, True)],
)
def test_a_requirement_is_met_only_if_its_interval_clears_the_bound(scores, prompts, met):
    def each(row):
        return [0.5, scores[row % len(scores)]]

    bound = 0.3 if prompts == 100 else 0.5
    assert confirmed_as(Goal("ab", "a", [f"b>={bound}"]), each, each, prompts).meets_goal == met


@pytest.mark.parametrize(("gain", "stays"), [(-0.05, True), (0.01, True), (0.1, False)])
def test_the_default_weights_stay_unless_they_are_beaten(gain, stays):
    outcome = confirmed_as(Goal("ab", "a", []), lambda row: [0.3 + gain + 0.4 * (row % 2), 1], lambda row: [0.5, 1])
    assert outcome.meets_goal and (outcome.preset.weights == {"a": 0.5, "b": 0.5}) == stays
    assert outcome.confirmed["a"].mean == pytest.approx(0.5 if stays else 0.5 + gain)


def test_a_preset_says_which_step_it_was_confirmed_on(base_model, tmp_path, caplog):
    train(base_model, tmp_path, max_steps=1)
    tune(tmp_path, budget=32)
    assert "confirmed at" not in caplog.text
    train(base_model, tmp_path, max_steps=2)
    config = Policy.from_pretrained(tmp_path).config
    assert (config.presets["tuned"].confirmed_at_step, config.step) == (1, 2)
    assert "'tuned' was confirmed at step 1, and this policy is at step 2" in caplog.text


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
    main([*command, "--require", "even<=9", "--name", "mine"])
    assert list(Policy.from_pretrained(tmp_path).config.presets) == ["mine"] and (tmp_path / "pareto.png").exists()


def test_tune_as_a_function(base_model, tmp_path):
    train(base_model, tmp_path)
    outcome = tune(tmp_path, maximize="low", require="even>=-9", budget=32)
    assert outcome.meets_goal and Policy.from_pretrained(tmp_path).config.presets == {"tuned": outcome.preset}


@pytest.mark.parametrize("seed", range(3))
def test_search_finds_an_optimum_that_only_strength_reaches(seed):
    config, rng = make_policy().config, np.random.default_rng(seed)

    def roll(pairs, turn):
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
    settings = {"max_steps": 40, "num_generations": 16, "max_completion_length": 1, "prefix_learning_rate": 0.03}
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
