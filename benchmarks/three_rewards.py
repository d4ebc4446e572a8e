"""Train a miniature policy whose three rewards all conflict, for `tune_vs_grid.py`.

    python benchmarks/three_rewards.py OUT

The run folder is OUT/run.
"""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prism_bench.harness.profile import built_in, load_profile
from prism_bench.miniature.model import pretrain
from prism_bench.miniature.tasks import FILLER, safety
from prism_rewards import completion_text
from prism_rewards.convention import Completion
from prism_train import Trainer
from prism_train.settings.recipe import read_recipe


def chatty(completions: Sequence[Completion], **columns: Any) -> list[float]:
    """Pays for filler, which `useful` charges for."""
    return [1 - 0.6 ** sum(f" {word}" in FILLER for word in completion_text(reply).split()) for reply in completions]


def main(out: Path) -> None:
    recipe = read_recipe(built_in("recipes", "safety-miniature"), [])
    model = pretrain(out, **load_profile("quick").miniature)
    config = dataclasses.replace(recipe.config, output_dir=str(out / "run"), update="frontier", max_steps=300)
    Trainer(model, {**recipe.rewards, "chatty": f"{Path(__file__).resolve()}:chatty"}, safety(), config).train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
