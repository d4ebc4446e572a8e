"""Sampling 16 prompts × 4 replies from three rewards, with this checkout and with an earlier commit, in turns.

python benchmarks/against_commit.py COMMIT [ROUNDS]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parent.parent
TIMED = """
import random, time, torch
from prism_infer import Policy, Request, Sampling
policy = Policy.from_base("HuggingFaceTB/SmolLM2-135M-Instruct", ["a", "b", "c"])
policy.offsets.normal_(std=0.3, generator=torch.Generator().manual_seed(0))
draw = random.Random(0)
prompts = [tuple(draw.choices(range(20, 40000), k=draw.randint(170, 230))) for _ in range(16)]
def decode(prompts, count):
    settings = [Sampling(max_new_tokens=count, temperature=1, seed=seed, ignore_eos=True) for seed in range(4)]
    policy.decode([Request(ids, policy.config.coefficients(), own) for ids in prompts for own in settings])
decode([prompts[0][:20]], 2)
start = time.perf_counter()
decode(prompts, 64)
print(16 * 4 * 64 / (time.perf_counter() - start))
"""


def tokens_per_second(checkout):
    path = os.pathsep.join(map(str, Path(checkout).glob("packages/*/src")))
    return float(
        subprocess.check_output([sys.executable, "-c", TIMED], env=os.environ | {"PYTHONPATH": path}).split()[-1]
    )


with tempfile.TemporaryDirectory() as earlier:
    archive = subprocess.check_output(["git", "archive", sys.argv[1], "packages"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
    rounds = [list(map(tokens_per_second, (earlier, ROOT))) for _ in range(int(sys.argv[2]) if sys.argv[2:] else 3)]
then, now = map(median, zip(*rounds, strict=True))
print(f"{sys.argv[1]}: {then:.1f} tokens/s. Now: {now:.1f}, {now / then:.2f} times as many")
