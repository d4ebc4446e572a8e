"""Train a small model to be brief or thorough, then move the trade-off without retraining."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from prism_bench.demo_task import MAX_TOKENS, brief, demo_prompts, thorough
from prism_bench.speed.sizes import DEFAULT_MODEL
from prism_infer import Policy, Sampling
from prism_infer.internal import Weights
from prism_train import TrainConfig, Trainer
from prism_train.internal import COLOURS, Table, panels, try_policy

REWARDS = {"brief": brief, "thorough": thorough}
THOROUGH_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
TEST_PROMPTS = 48
SETTINGS: dict[str, Any] = {
    "update": "frontier",
    "max_steps": 45,
    "prompts_per_step": 4,
    "num_generations": 4,
    "max_completion_length": MAX_TOKENS,
    "temperature": 0.8,
    "weight_concentration": 0.3,  # with so few steps, spend them near the ends of the trade-off
    "default_weight_share": 0.0,
    "prefix_learning_rate": 2.5e-2,
    "learning_rate": 3e-4,
    "lora_rank": 8,
    "gradient_accumulation_steps": 2,
}


def measure(policy: Policy, weights: Weights, *, seed: int, prompts: int = TEST_PROMPTS) -> dict[str, Any]:
    """Mean length and rewards of sampled replies to held-out prompts."""
    rows = dict(enumerate(demo_prompts("test").to_list()[:prompts]))
    sampling = Sampling(max_new_tokens=MAX_TOKENS, temperature=SETTINGS["temperature"], seed=seed)
    trials = try_policy(policy, rows, REWARDS, sampling, weights=weights)
    return {
        "length": fmean(len(trial.completion.token_ids) for trial in trials),
        **{name: fmean(trial.rewards[name] or 0 for trial in trials) for name in REWARDS},
        "replies": [trial.completion.text for trial in trials],
    }


def run_demo(out: Path, model: str = DEFAULT_MODEL, **overrides: Any) -> None:
    config = TrainConfig(output_dir=str(out), **SETTINGS | overrides)
    print(f"Training {model} with the `{config.rule}` update on the rewards `brief` and `thorough`.", flush=True)
    Trainer(model, REWARDS, demo_prompts(), config).train()

    policy = Policy.from_pretrained(out)
    weightings = {
        f"{1 - share:.2f} : {share:.2f}": {"brief": 1 - share, "thorough": share} for share in THOROUGH_SHARES
    }
    prompt = demo_prompts("test")[0]["prompt"]
    replies = policy.generate([prompt] * len(weightings), list(weightings.values()), max_new_tokens=MAX_TOKENS)
    Table(
        prompt, ["brief : thorough", "Reply"], [[name, r.text] for name, r in zip(weightings, replies, strict=True)]
    ).show()

    results = {name: measure(policy, weights, seed=config.seed) for name, weights in weightings.items()}
    results["base model"] = measure(Policy.from_base(model), None, seed=config.seed)
    rows = [[name, f"{r['length']:.1f}", f"{r['brief']:.2f}", f"{r['thorough']:.2f}"] for name, r in results.items()]
    Table(
        f"Means over {TEST_PROMPTS} held-out prompts", ["brief : thorough", "Tokens", "brief", "thorough"], rows
    ).show()
    (out / "tradeoff.json").write_text(json.dumps(results, indent=2) + "\n")
    draw_tradeoff(results, out / "tradeoff.png")
    print(f"The plot is {out / 'tradeoff.png'}. Next: prism-infer serve {out}")


def draw_tradeoff(results: dict[str, dict[str, Any]], path: Path) -> None:
    *steered, base = results.values()
    figure, (lengths, front) = panels(2)
    lengths.plot(THOROUGH_SHARES, [result["length"] for result in steered], marker="o", label="one PRISM policy")
    lengths.axhline(base["length"], color=COLOURS[6], linestyle="--", label="base model")
    lengths.set(xlabel="weight on thorough", ylabel="reply length (tokens)", xticks=THOROUGH_SHARES, ylim=(0, None))
    lengths.legend(frameon=False, loc="lower right")
    front.plot([result["brief"] for result in steered], [result["thorough"] for result in steered], marker="o")
    front.plot(base["brief"], base["thorough"], "s", color=COLOURS[6])
    for label, result in zip([*map("{:g}".format, THOROUGH_SHARES), "base"], results.values(), strict=True):
        front.annotate(label, (result["brief"], result["thorough"]), (5, 4), textcoords="offset points")
    front.set(xlabel="brief reward", ylabel="thorough reward")
    front.margins(0.12)
    figure.savefig(path)
