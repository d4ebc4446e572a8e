"""The benchmarks run and do equal work. What they measure is never asserted."""

import json

import pytest
import torch

from prism_bench.cli import main
from prism_bench.speed.blend import decoding_table
from prism_bench.speed.sizes import Sizes
from prism_bench.speed.train import against_trl


def test_training_benchmark():
    table = against_trl(Sizes(model="random-tiny", prompt_tokens=8, completion_tokens=4, steps=1, dtype="float32"))
    assert [row[0].split(",")[0] for row in table.rows] == ["TRL", "ours", "ours", "ours"]
    assert all(float(row[-1]) > 3.5 for row in table.rows)


def test_blend_benchmark():
    sizes = Sizes(model="random-tiny", prompt_tokens=8, completion_tokens=4, dtype="float32")
    assert [len(row) for row in decoding_table(sizes).rows] == [4, 4, 4]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_gpu_command_skips_without_one(capsys):
    main(["gpu"])
    assert "skipped" in capsys.readouterr().out


def test_the_demo_runs(base_model, tmp_path, capsys):
    main(["demo", "--model", base_model, "--out", str(tmp_path / "demo"), "--max-steps", "1"])
    assert "The policy's strength is" in capsys.readouterr().out
    for folder, expected in (("demo", ["prism", "branch"]), ("demo-blend", ["blend", None])):
        config, results = (json.loads((tmp_path / folder / name).read_text()) for name in ("run.json", "tradeoff.json"))
        assert [config["config"][name] for name in ("method", "update")] == expected
        assert {name: len(rows) for name, rows in results.items()} == {"trained forms": 6, "held-out forms": 6}
        assert (tmp_path / folder / "tradeoff.png").exists()
