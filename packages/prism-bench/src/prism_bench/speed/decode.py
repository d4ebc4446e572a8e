"""The paper's Table 9: decoding a mixture beside decoding one policy."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from prism_bench import machine
from prism_bench.speed.shapes import model_to_time, random_prompts
from prism_bench.speed.sizes import DEFAULT_MODEL
from prism_core import compose_logits
from prism_infer import Policy, Request, Sampling
from prism_infer.internal import copy_model, folds, pick_device, pick_dtype
from prism_train.internal import Table

PREFIX_LENGTH = 6
STOCK, SINGLE = "transformers generate, one policy", "ours, one branch"


def _generate(model: PreTrainedModel, ids: Tensor, new_tokens: int, **options: Any) -> None:
    settings = GenerationConfig(max_new_tokens=new_tokens, min_new_tokens=new_tokens, do_sample=False)
    model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=settings, **options)


def _stacked(model: PreTrainedModel, ids: Tensor, new_tokens: int, coefficients: tuple[float, ...]) -> None:
    """A whole row, prefill and projection per branch, as the paper describes its decoder."""
    branches, factors = len(coefficients), torch.tensor(coefficients, device=ids.device)

    def compose(_: Tensor, scores: Tensor) -> Tensor:
        own = scores.unflatten(0, (branches, -1)).nan_to_num(neginf=-1e4)
        return compose_logits(own[:-1], own[-1], factors[:-1], -factors[-1]).repeat(branches, 1)

    _generate(model, ids.repeat(branches, 1), new_tokens, logits_processor=LogitsProcessorList([compose]))


def _ours(policy: Policy, ids: Tensor, new_tokens: int) -> Callable[[], Any]:
    sampling = Sampling(max_new_tokens=new_tokens, ignore_eos=True)
    requests = [Request(tuple(row), policy.config.coefficients(), sampling) for row in ids.tolist()]
    return lambda: policy.decode(requests, max_batch_size=len(requests))  # building the engine is timed too


def measure_decoding(
    model: str = DEFAULT_MODEL,
    *,
    batch_size: int = 1,
    prompt_tokens: int = 64,
    new_tokens: int = 256,
    repeats: int = 3,
    dtype: str = "auto",
    device: str | None = None,
) -> dict[str, Any]:
    """Median wall time of greedy decoding, prefill included. The decoders take turns, after one warm-up round.

    Args:
        model: a hub id, a folder, or a shape such as random-qwen2.5-3b.
    """
    place = pick_device(device)
    backbone, tokenizer = model_to_time(model, pick_dtype(dtype, place), place)
    stock = copy_model(backbone, lambda data: data)
    if folds(stock):
        stock.set_attn_implementation("sdpa")
    ids = random_prompts(batch_size, prompt_tokens, backbone.config.vocab_size).to(place)
    policies = {
        f"ours, N = {n}": Policy.from_model(
            backbone, tokenizer, [f"r{i}" for i in range(n)], prefix_length=PREFIX_LENGTH
        )
        for n in (2, 3)
    }
    for policy in policies.values():
        policy.offsets.normal_(std=0.3)
    decoders: dict[str, Callable[[], Any]] = {
        STOCK: partial(_generate, stock, ids, new_tokens),
        "naive stacking, N = 3": partial(_stacked, stock, ids, new_tokens, policy.config.coefficients()),
        SINGLE: _ours(Policy.from_model(backbone, tokenizer), ids, new_tokens),
        **{name: _ours(policy, ids, new_tokens) for name, policy in policies.items()},
    }
    seconds: dict[str, list[float]] = {name: [] for name in decoders}
    memory: dict[str, float] = {}
    for turn in range(repeats + 1):
        for name, decode in decoders.items():
            if turn == 0:  # handing memory back slows what follows, so it is measured in the warm-up round
                machine.reset_peak_memory(place)
            start = time.perf_counter()
            decode()
            machine.wait_for(place)
            seconds[name].append(time.perf_counter() - start)
            memory.setdefault(name, machine.peak_memory_gb(place))
    return {
        "setting": f"{backbone.num_parameters() / 1e6:,.1f}M parameters, {str(backbone.dtype).removeprefix('torch.')}, "
        f"batch {batch_size}, {prompt_tokens} + {new_tokens} tokens, median of {repeats}",
        "tokens": batch_size * new_tokens,
        "seconds": {name: median(times[1:]) for name, times in seconds.items()},
        "memory_gb": memory,
    }


def decoding_table(result: dict[str, Any]) -> Table:
    times = result["seconds"]
    rows = [
        [
            name,
            f"{s:.3g}",
            f"{result['tokens'] / s:.1f}",
            f"{result['memory_gb'][name]:.2f}",
            f"{s / times[STOCK]:.2f}",
            f"{s / times[SINGLE]:.2f}",
        ]
        for name, s in times.items()
    ]
    return Table(
        result["setting"], ["Decoder", "Latency (s)", "Tokens/s", "Peak GB", "× generate", "× one branch"], rows
    )
