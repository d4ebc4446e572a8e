"""Train a miniature policy whose three rewards all conflict, for `tune_vs_grid.py`.

    python benchmarks/three_rewards.py OUT

The run folder is OUT/run.
"""

import dataclasses
import sys
from pathlib import Path

from prism_bench.harness.profile import built_in, load_profile
from prism_bench.miniature.model import pretrain
from prism_bench.miniature.tasks import safety
from prism_train import Trainer
from prism_train.settings.recipe import read_recipe


def main(out: Path) -> None:
    recipe = read_recipe(built_in("recipes", "conflict-miniature"), [])
    model = pretrain(out, **load_profile("quick").miniature)
    config = dataclasses.replace(recipe.config, output_dir=str(out / "run"), update="frontier", max_steps=100)
    Trainer(model, recipe.rewards, safety(), config).train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
