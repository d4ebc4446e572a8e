"""How much of the demo policy's gain over the base model does a distilled student keep?

    python benchmarks/distill_gain.py RUN STUDENT_OF_BRIEF STUDENT_OF_THOROUGH

Each student is scored on the reward that its teacher's weights favour. All models get the same held-out prompts and
random seeds, and the interval is a bootstrap over the paired replies.
"""

import sys

import numpy as np
from scipy import stats

from prism_bench.demo import REWARDS, SETTINGS
from prism_bench.demo_task import MAX_TOKENS, demo_prompts
from prism_infer import Policy, Sampling
from prism_train.trial import try_policy

SAMPLES_PER_PROMPT = 3


def scores(policy: Policy, weights: dict[str, float] | None = None) -> dict[str, np.ndarray]:
    rows = [row for row in enumerate(demo_prompts("test")) for _ in range(SAMPLES_PER_PROMPT)]
    sampling = Sampling(max_new_tokens=MAX_TOKENS, temperature=SETTINGS["temperature"], seed=0)
    trials = try_policy(policy, rows, REWARDS, sampling, weights=weights)
    return {name: np.array([trial.rewards[name] for trial in trials]) for name in REWARDS}


def kept(base: np.ndarray, teacher: np.ndarray, student: np.ndarray) -> float:
    return 100 * float((student - base).mean() / (teacher - base).mean())


def main(run: str, *students: str) -> None:
    teacher = Policy.from_pretrained(run)
    base = scores(Policy.from_base(teacher.config.base_model))
    for name, student in zip(REWARDS, students, strict=True):
        weights = {reward: float(reward == name) for reward in REWARDS}
        samples = (base[name], scores(teacher, weights)[name], scores(Policy.from_base(student))[name])
        low, high = stats.bootstrap(samples, kept, paired=True, method="percentile", rng=0).confidence_interval
        means = ", ".join(
            f"{who} {s.mean():.3f}" for who, s in zip(("base", "teacher", "student"), samples, strict=True)
        )
        print(
            f"{name}: {means}; kept {kept(*samples):.0f}% ({low:.0f} to {high:.0f}), n = {len(samples[0])}", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
