import pytest
import torch

from prism_train import TrainConfig
from prism_train.learner.schedule import rate_factor
from runs import fixed_rollouts, make_learner, state, train


@pytest.mark.parametrize(
    ("schedule", "warmup_steps", "expected"),
    [
        ("constant", 0, [1, 1, 1, 1, 1, 1]),
        ("constant", 4, [0.25, 0.5, 0.75, 1, 1, 1]),
        ("linear", 0, [1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
        ("linear", 2, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("linear", 6, [1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6, 1]),
        ("cosine", 0, [1, 0.9330, 0.75, 0.5, 0.25, 0.0670]),
        ("cosine", 2, [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_literal_values(schedule, warmup_steps, expected):
    config = TrainConfig(output_dir="x", max_steps=6, lr_scheduler_type=schedule, warmup_steps=warmup_steps)
    assert [rate_factor(config, step) for step in range(1, 7)] == pytest.approx(expected, abs=1e-4)


def test_the_schedule_scales_the_step_of_the_backbone_and_of_the_offsets():
    moves = []
    for warmup_steps in (0, 4):
        learner, _ = make_learner(warmup_steps=warmup_steps)
        before = state(learner)
        learner.update(fixed_rollouts("frontier"), 1)
        moves.append([after - start for start, after in zip(before, state(learner), strict=True)])
    assert all(move.abs().max() > 1e-3 for move in moves[0])
    torch.testing.assert_close([move / 4 for move in moves[0]], moves[1], atol=1e-6, rtol=0)


def test_a_run_logs_its_rate(base_model, tmp_path):
    rows = train(base_model, tmp_path, lr_scheduler_type="linear", warmup_steps=2)
    assert [row["learning_rate"] for row in rows] == pytest.approx([0.005, 0.01, 0.01, 0.005])
