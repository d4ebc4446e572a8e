"""The paper's five recipes, on a tiny stand-in."""

import json

import pytest

from prism_bench.harness.profile import built_in
from prism_infer import Policy
from prism_train.cli import main
from prism_train.run.folder import RunFolder
from prism_train.settings.recipe import read_recipe
from tiny import save_model, save_score_model
from upstream import write_data

# Tables 6 to 8: rate, completions in a batch and a mini batch, prompt and reply limits, epochs, steps, KL.
TABLES = {
    "science-deepseek-r1-1.5b": (1e-5, 512, None, 1024, 1000, 1.5, None, 0),
    "science-qwen2.5-1.5b": (1e-5, 512, None, 1024, 1000, 1, None, 0),
    "science-qwen2.5-3b": (1e-5, 512, None, 1024, 1000, 1, None, 0),
    "tools-qwen2.5-3b": (1e-5, 2048, 128, 2048, 1024, 2, None, 0),
    "safety-qwen2.5-3b": (1e-6, 128, None, 512, 1024, None, 540, 0.001),
}


@pytest.mark.parametrize("name", TABLES)
def test_the_settings_are_the_papers(name):
    c = read_recipe(built_in("recipes", name)).config
    sizes = (c.prompts_per_step * c.num_generations, c.mini_batch_size, c.max_prompt_length, c.max_completion_length)
    assert (c.learning_rate, *sizes, c.num_train_epochs, c.max_steps, c.beta) == TABLES[name]
    assert (c.lora_rank, c.lora_alpha, c.lora_dropout, len(c.lora_target_modules), c.num_generations) == (
        32,
        64,
        0.05,
        7,
        4,
    )
    assert (c.rule, c.concentration, c.insert_prefix, c.prefix_learning_rate) == ("branch", None, True, None)


@pytest.mark.parametrize("name", TABLES)
def test_two_steps_on_a_stand_in(name, tmp_path):
    path = built_in("recipes", name)
    source = write_data(tmp_path / "data") / read_recipe(path).data.dataset.partition(":")[2]
    flags = {
        "model": save_model(tmp_path / "model", "qwen2"),
        "dataset_args.source": source,
        "output_dir": tmp_path / "run",
        "max_steps": 2,
        "prompts_per_step": 4,
        "max_completion_length": 4,
        "distributed": "ddp",
    }
    if name.startswith("tools"):
        flags["mini_batch_size"] = 8
    if name.startswith("safety"):
        flags |= dict.fromkeys(["rewards.useful.use", "rewards.harmless.use"], save_score_model(tmp_path / "judge"))
    main([str(path), *(f"--{flag}={value}" for flag, value in flags.items())])
    first, second = RunFolder(tmp_path / "run").metrics()
    assert first["step"] == 1 and all(
        second[f"rewards/{reward}/frac_missing"] == 0 for reward in read_recipe(path).rewards
    )
    assert len(Policy.from_pretrained(tmp_path / "run").config.inserted_ids) == 1
    assert json.loads((tmp_path / "run/policy/adapter_config.json").read_text())["r"] == 32
