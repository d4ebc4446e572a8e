"""GPU correctness and speed on random weights of Qwen2.5's shapes. Needs no network."""

import importlib.util
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from datasets import Dataset

from prism_bench import machine
from prism_bench.speed.decode import decoding_table, measure_decoding
from prism_bench.speed.shapes import model_to_time, random_prompts
from prism_bench.speed.sizes import Sizes
from prism_bench.speed.train import against_trl
from prism_core import compose_logits, token_logprobs
from prism_infer import Policy, Request, Sampling
from prism_train import TrainConfig, Trainer
from prism_train.internal import RunFolder


@torch.no_grad()
def decoding_error(shape: str, device: torch.device, dtype: torch.dtype, *, compile: bool) -> float:
    """The largest gap in log-prob between the engine and each branch run alone through transformers' attention."""
    policy = Policy.from_model(*model_to_time(shape, dtype, device), ["a", "b", "c"], prefix_length=6)
    policy.offsets.normal_()
    requests = [
        Request(
            tuple(ids[: 20 + 30 * row]),
            policy.config.coefficients({"a": 1, "b": row, "c": 2}),
            Sampling(max_new_tokens=40 - 7 * row, temperature=1, seed=row, ignore_eos=True),
        )
        for row, ids in enumerate(random_prompts(5, 140, policy.model.config.vocab_size).tolist())
    ]
    gaps = []
    for request, out in zip(requests, policy.decode(requests, max_batch_size=3, compile=compile), strict=True):
        end, ids = len(request.prompt_ids), torch.tensor([*request.prompt_ids, *out.token_ids], device=device)
        embeddings = policy.model.get_input_embeddings()(ids[:-1]).repeat(len(policy.offsets), 1, 1)
        embeddings[:, end - 6 : end] += policy.scaled_offsets
        own = policy.model(inputs_embeds=embeddings).logits[:, end - 1 :]
        logits = compose_logits(own[:-1], own[-1], request.coefficients[:-1], -request.coefficients[-1])
        gaps.append((token_logprobs(logits, ids[end:]).cpu() - torch.tensor(out.logprobs)).abs().max())
    return torch.stack(gaps).max().item()


def training_shortfall(device: torch.device, **settings: object) -> float:
    """1 minus a reward that a tiny model must learn, about 0.5 at the start."""

    def low(completion_ids: list[list[int]], **_: object) -> list[float]:
        return [sum(token < 256 for token in ids) / len(ids) for ids in completion_ids]

    with tempfile.TemporaryDirectory() as scratch:
        for part in model_to_time("random-tiny", torch.float32, device):
            part.save_pretrained(Path(scratch, "model"))
        fixed = {
            "max_steps": 40,
            "prompts_per_step": 2,
            "max_completion_length": 8,
            "learning_rate": 1e-2,
            "lora_rank": 0,
        }
        config = TrainConfig(output_dir=f"{scratch}/run", progress=False, **fixed | settings)  # type: ignore[arg-type]
        Trainer(
            Path(scratch, "model"), {"a": low, "b": low}, Dataset.from_dict({"prompt": ["<1>" * 12]}), config
        ).train()
        return 1 - sum(row["rewards/a/mean"] for row in RunFolder(config.output_dir).metrics()[-5:]) / 5


def run_checks(device: torch.device, shape: str = "random-qwen2.5-0.5b", *, compile: bool = True) -> bool:
    checks: dict[str, tuple[Callable[[], float], float]] = {
        "float32 decoding": (lambda: decoding_error(shape, device, torch.float32, compile=False), 1e-3),
        "bfloat16 decoding": (lambda: decoding_error(shape, device, torch.bfloat16, compile=False), 0.25),
        "PRISM training": (lambda: training_shortfall(device), 0.3),
        "frontier training, checkpointed": (
            lambda: training_shortfall(device, update="frontier", gradient_checkpointing=True),
            0.3,
        ),
    }
    if compile:
        checks["float32 decoding, compiled"] = (  # two layers take a minute to compile
            lambda: decoding_error("random-tiny", device, torch.float32, compile=True),
            1e-3,
        )
    passed = []
    for name, (check, limit) in checks.items():
        passed.append((value := check()) <= limit)
        print(f"{'ok' if passed[-1] else 'FAILED':8}{name}: {value:.2g} (at most {limit:g})", flush=True)
    return all(passed)


def main(parts: Sequence[str]) -> bool:
    if not torch.cuda.is_available():
        print("No GPU: skipped.")
        return True
    print(machine.describe(), flush=True)
    passed = "check" not in parts or run_checks(torch.device("cuda"))
    if "decode" in parts:
        for batch_size in (1, 64):
            decoding_table(measure_decoding("random-qwen2.5-3b", batch_size=batch_size, new_tokens=64)).show()
    if "train" in parts:
        sizes = Sizes(model="random-qwen2.5-1.5b", completion_tokens=128)
        against_trl(sizes, with_trl=importlib.util.find_spec("trl") is not None).show()
    return passed
