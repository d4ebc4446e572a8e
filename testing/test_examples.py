"""The programs in examples/ run as they are, on a tiny model."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

from safetensors.torch import load_file

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, model, folder, *more):
    done = subprocess.run([sys.executable, EXAMPLES / name, model, *more], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_own_rewards(base_model, tmp_path):
    printed = run("own_rewards.py", base_model, tmp_path)
    assert "{'mentions': 1, 'short': 0}" in printed and "{'mentions': 0, 'short': 1}" in printed


def test_own_algorithm_is_short_and_trains(base_model, tmp_path):
    assert len((EXAMPLES / "own_algorithm.py").read_text().splitlines()) < 30
    run("own_algorithm.py", base_model, tmp_path)
    folder = tmp_path / "runs/own-algorithm"
    assert json.loads((folder / "run.json").read_text())["config"]["method"] == "__main__:WorstReward"
    adapter = load_file(folder / "policy/adapter_model.safetensors")
    assert all(tensor.any() for name, tensor in adapter.items() if "lora_B" in name)  # they start at 0


def test_the_flat_loop_learns(base_model, tmp_path):
    lines = run("flat_loop.py", base_model, tmp_path, "1e-2").splitlines()
    letters = [float(line.split()[3].rstrip(",")) for line in lines if line.startswith("step")]
    assert fmean(letters[-5:]) > fmean(letters[:5]) + 0.2


def test_our_advantages_inside_trl(base_model, tmp_path):
    assert max(json.loads(run("inside_trl.py", base_model, tmp_path).rpartition("spread:")[2])) > 0
