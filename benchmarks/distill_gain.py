"""How much of the demo policy's gain over the base model does a distilled student keep?

    python benchmarks/distill_gain.py RUN REWARD STUDENT

The student was distilled with all the weight on REWARD, and is scored on it. All models get the same held-out
prompts and random seeds, and the interval is a bootstrap over the paired replies.
"""

import sys

import numpy as np
from scipy import stats

from prism_bench.demo import REWARDS, SHARED
from prism_bench.demo_task import MAX_TOKENS, demo_prompts
from prism_infer import Policy, Sampling
from prism_train.rollout.trial import try_policy

SAMPLES_PER_PROMPT = 8


def scores(policy: Policy, name: str, weights: dict[str, float] | None = None) -> np.ndarray:
    rows = [row for row in enumerate(demo_prompts("test")) for _ in range(SAMPLES_PER_PROMPT)]
    sampling = Sampling(max_new_tokens=MAX_TOKENS, temperature=SHARED["temperature"], seed=0)
    trials = try_policy(policy, rows, REWARDS, sampling, weights=weights)
    return np.array([trial.rewards[name] for trial in trials])


def kept(base: np.ndarray, teacher: np.ndarray, student: np.ndarray) -> float:
    return 100 * float((student - base).mean() / (teacher - base).mean())


def main(run: str, name: str, student: str) -> None:
    teacher = Policy.from_pretrained(run)
    samples = {
        "base": scores(Policy.from_base(teacher.config.base_model), name),
        "teacher": scores(teacher, name, {reward: float(reward == name) for reward in REWARDS}),
        "student": scores(Policy.from_base(student), name),
    }
    data = tuple(samples.values())
    low, high = stats.bootstrap(data, kept, paired=True, method="percentile", rng=0).confidence_interval
    means = ", ".join(f"{who} {values.mean():.3f}" for who, values in samples.items())
    print(f"{name}: {means}; kept {kept(*data):.0f}% ({low:.0f} to {high:.0f}), n = {len(data[0])}")


if __name__ == "__main__":
    main(*sys.argv[1:])
