"""Does `tune` find what a dense grid finds, with a third of the rollouts?

    python benchmarks/tune_vs_grid.py RUN PARTS PROMPTS [--maximize NAME] [--require '["NAME>=0.3"]']

The grid has every weighting in steps of 1/PARTS, at the policy's γ, on PROMPTS prompts each. Both winners are then
scored on `--final` further rollouts, since the best of many noisy grid means is biased upwards. `--seeds`
repeats `tune`, and `--budget` gives it fewer rollouts.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np
from jsonargparse import auto_cli

from prism_infer import Policy, Preset, Sampling
from prism_rewards import load_reward
from prism_train.display.estimates import Estimate
from prism_train.jobs.tuning.goal import Goal
from prism_train.jobs.tuning.tune import roller, tune
from prism_train.run.saved import SavedRun


def main(
    folder: str,
    parts: int,
    prompts: int,
    maximize: str | None = None,
    require: Sequence[str] = (),
    final: int = 128,
    seeds: int = 1,
    budget: int | None = None,
) -> None:
    run, policy = SavedRun(folder), Policy.from_pretrained(folder)
    names, table, settings = policy.config.rewards, run.prompts(), run.settings("temperature", "max_completion_length")
    assert table is not None
    rows = list(table.shuffle(seed=1))
    sampling = Sampling(temperature=settings["temperature"], max_new_tokens=settings["max_completion_length"], seed=1)
    roll = roller(
        policy, rows, {name: load_reward(spec) for name, spec in run.rewards(trusted=False).items()}, sampling
    )
    grid = [
        Preset(weights={name: picks.count(name) / parts for name in names}, gamma=policy.config.gamma)
        for picks in combinations_with_replacement(names, parts)
    ]
    scores = roll([(row, preset) for preset in grid for row in range(prompts)], 0).reshape(len(grid), prompts, -1)
    best = grid[Goal(names, maximize, require).best(np.nanmean(scores, 1))]

    def show(title: str, preset: Preset, rollouts: int) -> None:
        rolled = roll([(row % len(rows), preset) for row in range(prompts, prompts + final)], 1)
        means = [f"{name} {Estimate.of(values.tolist(), 'rows')}" for name, values in zip(names, rolled.T, strict=True)]
        print(f"{title}: {rollouts} rollouts, {preset}: {', '.join(means)}", flush=True)

    show("grid", best, len(grid) * prompts)
    budget = budget or len(grid) * prompts // 3
    for seed in range(seeds):
        outcome = tune(folder, maximize=maximize, require=require, budget=budget, name=None, seed=seed)
        print("tune confirmed:", outcome.meets_goal, {name: str(value) for name, value in outcome.confirmed.items()})
        show("tune", outcome.preset, outcome.rollouts)


if __name__ == "__main__":
    auto_cli(main)
