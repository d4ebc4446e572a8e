"""GPU correctness and speed on random weights of Qwen2.5's shapes. Needs no network."""

import importlib.util
import math
import traceback
from collections.abc import Sequence

import torch

from prism_bench import machine
from prism_bench.gpu_checks import CHECKS
from prism_bench.speed import blend
from prism_bench.speed.decode import decoding_table, measure_decoding
from prism_bench.speed.sizes import Sizes
from prism_bench.speed.train import against_trl

SHAPE = "random-qwen2.5-0.5b"


def run_checks(device: torch.device) -> bool:
    """One that raises fails, and the others still run."""
    passed = []
    for name, check in CHECKS.items():
        try:
            value = check.measure(device, SHAPE)
        except Exception:
            traceback.print_exc()
            value = math.nan
        passed.append(value <= check.limit)
        print(f"{'ok' if passed[-1] else 'FAILED':8}{name}: {value:.2g} (at most {check.limit:g})", flush=True)
    return all(passed)


def main(parts: Sequence[str]) -> bool:
    if not torch.cuda.is_available():
        print("No GPU: skipped.")
        return True
    print(machine.describe(), flush=True)
    passed = "check" not in parts or run_checks(torch.device("cuda"))
    if "decode" in parts:
        for batch_size in (1, 64):
            decoding_table(measure_decoding("random-qwen2.5-3b", batch_size=batch_size)).show()
        blend.decoding_table(Sizes(model="random-qwen2.5-3b", prompt_tokens=64)).show()
    if "train" in parts:
        sizes = Sizes(model="random-qwen2.5-1.5b", completion_tokens=128)
        against_trl(sizes, with_trl=importlib.util.find_spec("trl") is not None).show()
    return passed
