"""One blend run against a GRPO-Sum run for each weighting, on the safety miniature.

    python benchmarks/blend_utility.py FOLDER FIRST_SEED SEEDS

Every run has the recipe's budget. Each method first picks its rates at equal weights, on validation rows and two other
seeds. Utility is the mean of w·r over five weightings, on the test rows.
"""

import dataclasses
import sys
from pathlib import Path
from statistics import fmean

from prism_bench.harness.profile import built_in, load_profile
from prism_bench.miniature.model import pretrain
from prism_bench.miniature.tasks import safety
from prism_train import Trainer, evaluate
from prism_train.internal import Estimate, Table, hold_out, read_recipe

SHARES, TUNING_SEEDS = (0.0, 0.25, 0.5, 0.75, 1.0), (1000, 1001)
BASELINES = ("grpo-sum", "grpo-product", "gdpo")

folder, first, count = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
profile, recipe = load_profile("quick"), read_recipe(built_in("recipes", "safety-miniature"), [])
model, test = pretrain(folder, **profile.miniature), safety(split="test")
rows, validation = hold_out(safety(), profile.validation_rows)


def utility(method, factor, seed, share, prompts):
    """A baseline is trained at the weights, and a blend is decoded at them."""
    weights, blends = {"useful": share, "harmless": 1 - share}, method == "blend"
    trained_at = None if blends or share == 0.5 else weights
    config = dataclasses.replace(
        recipe.config,
        output_dir=folder / f"{method}-{factor}-{seed}-{share if trained_at else 'equal'}",
        method=method,
        seed=seed,
        reward_weights=trained_at,
        learning_rate=factor * recipe.config.learning_rate,
        blend_learning_rate=factor * recipe.config.blend_learning_rate,
        progress=False,
    )
    Trainer(model, recipe.rewards, rows, config).train()
    (result,) = evaluate(config.output_dir, weights=weights if blends else None, dataset=prompts, seed=seed)
    return sum(weight * result.rewards[name].mean for name, weight in weights.items())


def tuned(method):
    return max(
        profile.learning_rate_factors,
        key=lambda factor: fmean(utility(method, factor, seed, 0.5, validation) for seed in TUNING_SEEDS),
    )


def over_seeds(values):
    return Estimate.of(list(values), "seeds")


factors, seeds = {method: tuned(method) for method in ("blend", *BASELINES)}, range(first, first + count)
equal = {method: [utility(method, factor, seed, 0.5, test) for seed in seeds] for method, factor in factors.items()}
whole = {
    method: [fmean(utility(method, factors[method], seed, share, test) for share in SHARES) for seed in seeds]
    for method in ("blend", "grpo-sum")
}
table = [
    [method, f"{factor:g}", over_seeds(whole[method]) if method in whole else "", over_seeds(equal[method])]
    for method, factor in factors.items()
]
Table(f"Means over {count} seeds, ± 95%", ["Method", "Rate ×", "Utility", "At equal weights"], table).show()
best = max(BASELINES, key=lambda method: fmean(equal[method]))
print("Blend's utility, as % of GRPO-Sum's:", over_seeds(100 * a / b for a, b in zip(*whole.values(), strict=True)))
print(f"At equal weights, minus {best}:", over_seeds(a - b for a, b in zip(equal["blend"], equal[best], strict=True)))
