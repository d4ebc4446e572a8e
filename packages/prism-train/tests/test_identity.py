import dataclasses

import pytest

from prism_train import TrainConfig
from prism_train.run.identity import RunIdentity


def identity(settings=(), **inputs):
    config = TrainConfig(**{"output_dir": "x", **dict(settings)})
    fields = {"kind": "train", "model": "m", "model_revision": None, "data": "d", "rewards": ["a", "b"]} | inputs
    return RunIdentity(settings=config.resolved(), **fields)


@pytest.mark.parametrize(
    "settings",
    [{"output_dir": "y", "max_steps": 7, "save_steps": 1, "gradient_checkpointing": True}, {"learning_rate": 1e-4}],
)
def test_free_settings_and_spelt_out_defaults_are_the_same_run(settings):
    assert identity(settings).differences(identity().record()) == []
    assert identity(settings).fingerprint == identity().fingerprint


@pytest.mark.parametrize(
    ("changed", "difference"),
    [
        (identity({"seed": 1}), "seed was 0 and is now 1"),
        (identity({"epsilon_high": 0.3}), "epsilon_high was None and is now 0.3"),
        (identity(data="e"), "data fingerprint was 'd' and is now 'e'"),
        (identity(model_revision="c"), "model revision was None and is now 'c'"),
        (identity(rewards=["b", "a"]), "reward names was ['a', 'b'] and is now ['b', 'a']"),
        (identity(others={"coefficients": (1.0,)}), "coefficients was None and is now [1.0]"),
    ],
)
def test_any_other_change_is_named_and_changes_the_fingerprint(changed, difference):
    assert changed.differences(identity().record()) == [difference]
    assert changed.fingerprint != identity().fingerprint


def test_a_setting_that_the_record_lacks_counts_as_its_default():
    older = dataclasses.replace(identity(), settings={k: v for k, v in identity().settings.items() if k != "beta"})
    assert identity().differences(older.record()) == []
    assert identity({"beta": 0.1}).differences(older.record()) == ["beta was 0.0 and is now 0.1"]
