"""Train a small model to be brief or thorough, with PRISM and as a blend, and then move the trade-off."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from prism_bench.demo_picture import THOROUGH_SHARES, Results, draw_tradeoff
from prism_bench.demo_task import MAX_TOKENS, brief, demo_prompts, thorough
from prism_bench.speed.sizes import DEFAULT_MODEL
from prism_infer import Policy, Sampling
from prism_infer.internal import Weights
from prism_train import TrainConfig, Trainer, calibrate
from prism_train.internal import Table, try_policy

REWARDS = {"brief": brief, "thorough": thorough}
TESTS = {"test": "trained forms", "new forms": "held-out forms"}  # both on held-out topics
SHARED: dict[str, Any] = {"max_completion_length": MAX_TOKENS, "temperature": 0.8, "lora_rank": 8}
SETTINGS: dict[str, dict[str, Any]] = {
    "prism": {
        "max_steps": 32,
        "prompts_per_step": 2,
        "num_generations": 8,
        "epsilon": 0.9,  # a wide clip lets the branches part further from the mixture
        "epsilon_high": 3.0,
        "prefix_learning_rate": 2.5e-2,
        "learning_rate": 2.5e-4,
        "gradient_accumulation_steps": 2,
    },
    "blend": {
        "max_steps": 40,
        "prompts_per_step": 4,
        "num_generations": 4,
        "default_weight_share": 0.0,  # so that a short run reaches both ends
        "learning_rate": 2e-4,
        "gradient_accumulation_steps": 1,
    },
}
CALIBRATION: dict[str, Any] = {"max_strength": 2, "budget": 320}  # two replies to each validation prompt


def measure(policy: Policy, weights: Weights, split: str, seed: int) -> dict[str, Any]:
    """Mean length and rewards of sampled replies."""
    sampling = Sampling(max_new_tokens=MAX_TOKENS, temperature=SHARED["temperature"], seed=seed)
    trials = try_policy(policy, dict(enumerate(demo_prompts(split))), REWARDS, sampling, weights=weights)
    return {
        "length": fmean(len(trial.completion.token_ids) for trial in trials),
        **{name: fmean(trial.rewards[name] or 0 for trial in trials) for name in REWARDS},
        "replies": [trial.completion.text for trial in trials],
    }


def run_demo(out: Path, model: str = DEFAULT_MODEL, methods: Sequence[str] = tuple(SETTINGS), **overrides: Any) -> None:
    """PRISM's run goes to `out`, and the blend's to `out` with "-blend" added."""
    folders = {"prism": out, "blend": out.resolve().with_name(f"{out.resolve().name}-blend")}
    configs = {
        method: TrainConfig(output_dir=str(folder), method=method, **SHARED | SETTINGS[method] | overrides)
        for method, folder in folders.items()
        if method in methods
    }
    base, seed = Policy.from_base(model), overrides.get("seed", TrainConfig.seed)
    untrained = {split: measure(base, None, split, seed) for split in TESTS}
    del base
    results = {_title(config): _steer(_train(model, config), untrained, config) for config in configs.values()}
    for method in configs:
        draw_tradeoff(results, folders[method] / "tradeoff.png")
    print(f"The plot is {folders[methods[0]] / 'tradeoff.png'}. Next: prism-infer serve {folders[methods[0]]}")


def _title(config: TrainConfig) -> str:
    return "PRISM" if config.rule == "branch" else config.rule


def _train(model: str, config: TrainConfig) -> Policy:
    print(f"Training {model} with {_title(config)} on the rewards `brief` and `thorough`.", flush=True)
    Trainer(model, REWARDS, demo_prompts(), config, demo_prompts("validation")).train()
    if config.method == "prism":  # a blend has learned each end itself
        print("Measuring how far the weights can be stretched.", flush=True)
        strength = calibrate(config.output_dir, rewards=REWARDS, seed=config.seed, **CALIBRATION).strength
        print(f"The policy's strength is {strength:g}.", flush=True)
    return Policy.from_pretrained(config.output_dir)


def _steer(policy: Policy, untrained: Mapping[str, dict[str, Any]], config: TrainConfig) -> Results:
    """Show and save what the policy does at each weighting."""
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
        own["base model"] = untrained[split]
        rows = [[name, f"{r['length']:.1f}", f"{r['brief']:.2f}", f"{r['thorough']:.2f}"] for name, r in own.items()]
        caption = f"{_title(config)}: means over {len(demo_prompts(split))} questions on held-out topics, in {title}"
        Table(caption, ["brief : thorough", "Tokens", "brief", "thorough"], rows).show()
    Path(config.output_dir, "tradeoff.json").write_text(json.dumps(results, indent=2) + "\n")
    return results
