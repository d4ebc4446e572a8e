"""Help and typos are answered before the slow imports. Which modules load is asserted, and never the time."""

import subprocess
import sys

import pytest

RUN = """
import atexit, runpy, sys
atexit.register(lambda: print("slow:", *{"torch", "transformers", "datasets", "scipy"} & sys.modules.keys()))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""
RECIPE = "model: m\ndataset: d.jsonl\noutput_dir: out\nrewards: {a: tool_format}\n"


def run(command, folder):
    done = subprocess.run([sys.executable, "-c", RUN, *command.split()], cwd=folder, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "slow:"
    return done


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("prism_train", "--prompts_per_step"),
        ("prism_train eval", "--samples"),
        ("prism_train tune", "--maximize"),
        ("prism_train distill", "--lora_rank"),
        ("prism_infer", "playground"),
        ("prism_infer generate", "--weights"),
        ("prism_infer serve", "--max_queue"),
        ("prism_bench", "demo"),
        ("prism_bench run", "--profile"),
        ("prism_bench speed train", "--generations"),
    ],
)
def test_help(command, shown, tmp_path):
    done = run(f"{command} --help", tmp_path)
    assert done.returncode == 0 and shown in done.stdout


@pytest.mark.parametrize(
    ("typo", "message"),
    [
        (RECIPE + "max_step: 3", "max_step"),
        (RECIPE + "max_steps: -3", "greater than 0"),
        (RECIPE + "method: gpdo", "unknown method"),
        (RECIPE + "reward_weights: {b: 1}", "unknown reward 'b'"),
        (RECIPE.replace("tool_format", "tool_fromat"), "unknown reward 'tool_fromat'"),
        (RECIPE.replace("tool_format", "'reward.py:f'"), "reward.py: there is no such file"),
        (RECIPE.replace("d.jsonl", "e.jsonl"), "no file e.jsonl"),
    ],
)
def test_a_recipes_typo(typo, message, tmp_path):
    (tmp_path / "d.jsonl").write_text('{"prompt": "a"}')
    (tmp_path / "recipe.yaml").write_text(typo)
    done = run("prism_train recipe.yaml", tmp_path)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
