"""Train a small model to be brief or thorough, then move the trade-off without retraining."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from prism_bench.demo_task import MAX_TOKENS, brief, demo_prompts, thorough
from prism_bench.speed.sizes import DEFAULT_MODEL
from prism_infer import Policy, Sampling
from prism_infer.internal import Weights
from prism_train import TrainConfig, Trainer, calibrate
from prism_train.internal import COLOURS, Table, panels, try_policy

REWARDS = {"brief": brief, "thorough": thorough}
THOROUGH_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
TESTS = {"test": "trained forms", "new forms": "held-out forms"}  # both on held-out topics
SETTINGS: dict[str, Any] = {
    "max_steps": 32,
    "prompts_per_step": 2,
    "num_generations": 8,
    "max_completion_length": MAX_TOKENS,
    "temperature": 0.8,
    "epsilon": 0.9,  # a wide clip lets the branches part further from the mixture
    "epsilon_high": 3.0,
    "prefix_learning_rate": 2.5e-2,
    "learning_rate": 2.5e-4,
    "lora_rank": 8,
    "gradient_accumulation_steps": 2,
}
CALIBRATION: dict[str, Any] = {"max_strength": 2, "budget": 320}  # two replies to each validation prompt

Results = dict[str, dict[str, dict[str, Any]]]  # by test, then by weighting


def measure(policy: Policy, weights: Weights, split: str, seed: int) -> dict[str, Any]:
    """Mean length and rewards of sampled replies."""
    sampling = Sampling(max_new_tokens=MAX_TOKENS, temperature=SETTINGS["temperature"], seed=seed)
    trials = try_policy(policy, dict(enumerate(demo_prompts(split))), REWARDS, sampling, weights=weights)
    return {
        "length": fmean(len(trial.completion.token_ids) for trial in trials),
        **{name: fmean(trial.rewards[name] or 0 for trial in trials) for name in REWARDS},
        "replies": [trial.completion.text for trial in trials],
    }


def run_demo(out: Path, model: str = DEFAULT_MODEL, **overrides: Any) -> None:
    config = TrainConfig(output_dir=str(out), **SETTINGS | overrides)
    method = "PRISM" if config.rule == "branch" else config.rule
    print(f"Training {model} with {method} on the rewards `brief` and `thorough`.", flush=True)
    Trainer(model, REWARDS, demo_prompts(), config, demo_prompts("validation")).train()
    print("Measuring how far the weights can be stretched.", flush=True)
    strength = calibrate(out, rewards=REWARDS, seed=config.seed, **CALIBRATION).strength
    print(f"The policy's strength is {strength:g}.", flush=True)

    policy, base = Policy.from_pretrained(out), Policy.from_base(model)
    weightings = {
        f"{1 - share:.2f} : {share:.2f}": {"brief": 1 - share, "thorough": share} for share in THOROUGH_SHARES
    }
    prompt = demo_prompts("new forms")[0]["prompt"]
    replies = policy.generate([prompt] * len(weightings), list(weightings.values()), max_new_tokens=MAX_TOKENS)
    rows = [[name, reply.text] for name, reply in zip(weightings, replies, strict=True)]
    Table(prompt, ["brief : thorough", "Reply"], rows).show()

    results: Results = {}
    for split, title in TESTS.items():
        own = results[title] = {name: measure(policy, w, split, config.seed) for name, w in weightings.items()}
        own["base model"] = measure(base, None, split, config.seed)
        rows = [[name, f"{r['length']:.1f}", f"{r['brief']:.2f}", f"{r['thorough']:.2f}"] for name, r in own.items()]
        caption = f"Means over {len(demo_prompts(split))} questions on held-out topics, in {title}"
        Table(caption, ["brief : thorough", "Tokens", "brief", "thorough"], rows).show()
    (out / "tradeoff.json").write_text(json.dumps(results, indent=2) + "\n")
    draw_tradeoff(results, out / "tradeoff.png")
    print(f"The plot is {out / 'tradeoff.png'}. Next: prism-infer serve {out}")


def draw_tradeoff(results: Results, path: Path) -> None:
    figure, (lengths, front) = panels(2)
    for colour, (title, own) in zip(COLOURS, results.items(), strict=False):
        *steered, base = own.values()
        lengths.plot(THOROUGH_SHARES, [result["length"] for result in steered], marker="o", color=colour, label=title)
        lengths.axhline(base["length"], color=colour, linestyle="--", linewidth=1, label=f"base model, {title}")
        front.plot(*([result[name] for result in steered] for name in REWARDS), marker="o", color=colour)
        front.plot(base["brief"], base["thorough"], "s", color=colour, fillstyle="none")
        for label, result in (("0", steered[0]), ("1", steered[-1]), ("base", base)):
            place = (result["brief"], result["thorough"])
            front.annotate(label, place, (5, 4), textcoords="offset points", color=colour)
    lengths.set(xlabel="weight on thorough", ylabel="reply length (tokens)", xticks=THOROUGH_SHARES, ylim=(0, None))
    front.set(xlabel="brief reward", ylabel="thorough reward")
    front.margins(0.12)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    figure.savefig(path)
