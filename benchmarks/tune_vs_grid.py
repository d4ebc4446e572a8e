"""Does `tune` find what a dense grid finds, with a third of the rollouts?

    python benchmarks/tune_vs_grid.py RUN PARTS PROMPTS [MAXIMIZE [REQUIREMENT ...]]

The grid has every weighting in steps of 1/PARTS, at the policy's γ, on PROMPTS prompts each. Both winners are then
scored on the same further rollouts, since the best of many noisy grid means is biased upwards.
"""

import sys
from itertools import combinations_with_replacement

import numpy as np

from prism_bench.estimates import Estimate
from prism_bench.tuning.goal import Goal
from prism_bench.tuning.tune import roller, tune
from prism_infer import Policy, Preset, Sampling
from prism_rewards import load_reward
from prism_train.saved import SavedRun

FINAL_ROLLOUTS = 128


def main(folder: str, parts: int, prompts: int, maximize: str | None = None, *require: str) -> None:
    run, policy = SavedRun(folder), Policy.from_pretrained(folder)
    names, table, settings = policy.config.rewards, run.prompts(), run.settings("temperature", "max_completion_length")
    assert table is not None
    rows = table.shuffle(seed=1).to_list()
    sampling = Sampling(temperature=settings["temperature"], max_new_tokens=settings["max_completion_length"], seed=1)
    roll = roller(policy, rows, {name: load_reward(spec) for name, spec in run.rewards().items()}, sampling)
    grid = [
        Preset(weights={name: picks.count(name) / parts for name in names}, gamma=policy.config.gamma)
        for picks in combinations_with_replacement(names, parts)
    ]
    scores = roll([(row, preset) for preset in grid for row in range(prompts)]).reshape(len(grid), prompts, -1)
    best = grid[Goal(names, maximize, require).best(np.nanmean(scores, 1))]
    outcome = tune(folder, maximize=maximize, require=require, budget=len(grid) * prompts // 3, name=None)
    print("tune confirmed:", outcome.meets_goal, {name: str(value) for name, value in outcome.confirmed.items()})
    for name, preset, rollouts in (("grid", best, len(grid) * prompts), ("tune", outcome.preset, outcome.rollouts)):
        final = roll([(row % len(rows), preset) for row in range(prompts, prompts + FINAL_ROLLOUTS)])
        means = [
            f"{reward} {Estimate.of(values.tolist(), 'rows')}" for reward, values in zip(names, final.T, strict=True)
        ]
        print(f"{name}: {rollouts} rollouts, {preset}: {', '.join(means)}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
