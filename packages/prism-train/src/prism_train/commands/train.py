"""`prism-train recipe.yaml`."""

from collections.abc import Sequence
from pathlib import Path

from prism_infer.internal import normalize_weights
from prism_rewards.internal import check_spec
from prism_train.data.files import check_source
from prism_train.settings.config import check_always_on
from prism_train.settings.recipe import Recipe, read_recipe


def train(arguments: Sequence[str]) -> None:
    has_file = bool(arguments) and not arguments[0].startswith("-")
    path, flags = (Path(arguments[0]), arguments[1:]) if has_file else (None, arguments or ["--help"])
    recipe = read_recipe(path, flags, check_source)
    _check_names(recipe)

    from prism_train.data.tables import load_data
    from prism_train.jobs.train import Trainer

    dataset, eval_dataset = load_data(recipe.data)
    trainer = Trainer(recipe.model, recipe.rewards, dataset, recipe.config, eval_dataset, recipe.monitors)
    policy = trainer.train()
    if trainer.cluster.is_main:
        print(f"The policy is in {policy}")


def _check_names(recipe: Recipe) -> None:
    """With the flags applied. The trainer would find these typos too, but only after its slow imports."""
    for source in filter(None, (recipe.data.dataset, recipe.data.eval_dataset)):
        check_source(source)
    for spec in (*recipe.rewards.values(), *recipe.monitors.values()):
        check_spec(spec)
    weights = (
        dict.fromkeys(recipe.rewards, 1.0) if recipe.config.reward_weights is None else recipe.config.reward_weights
    )
    normalize_weights(weights, list(recipe.rewards))
    check_always_on(recipe.config, weights)
