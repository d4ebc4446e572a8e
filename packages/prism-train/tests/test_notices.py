import random

import pytest

from prism_train.run.notices import DriftWatch


def notices(caplog, means, spread=0.3):
    watch = DriftWatch(["r"], "branch", [])
    for mean in means:
        watch.observe({"rewards/r/mean_at_default": mean, "rewards/r/std": spread})
    return [record.getMessage() for record in caplog.records]


@pytest.mark.parametrize("seed", range(5))
def test_noise_is_not_a_fall(caplog, seed):
    draw = random.Random(seed)
    assert notices(caplog, [draw.gauss(0.5, 0.15) for _ in range(300)]) == []


def test_a_certain_but_tiny_fall_is_not_worth_a_word(caplog):
    assert notices(caplog, [0.5] * 10 + [0.49] * 10) == []


def test_a_clear_fall_is_said_once_and_steps_without_a_score_are_skipped(caplog):
    (notice,) = notices(caplog, [0.5, 0.52, None] * 5 + [0.3] * 40)
    assert "from 0.51 at the start" in notice
