"""What a blend costs beside one plain policy, in training and in decoding."""

import dataclasses
import time
from statistics import median

import torch

from prism_bench import machine
from prism_bench.speed.shapes import model_to_time, random_prompts
from prism_bench.speed.sizes import Sizes
from prism_bench.speed.train import compare
from prism_core import sample_weights
from prism_infer import Engine, Policy, Request, Sampling
from prism_infer.internal import RewardAdapters, pick_device, pick_dtype
from prism_train import TrainConfig
from prism_train.internal import Table, linear_layers

REWARD_COUNTS, BATCH_SIZES = (3, 8), (1, 16, 64)


def training_table(sizes: Sizes) -> Table:
    cases = {f"blend, N = {count}": ({"rewards": count}, {"method": "blend"}) for count in REWARD_COUNTS}
    return compare(sizes, {"GDPO": ({}, {"method": "gdpo"}), **cases})


def decoding_table(sizes: Sizes) -> Table:
    """Every row has its own weights. The engines take turns step by step, and prefill is left out."""
    device = pick_device(None)
    plain = Policy.from_model(*model_to_time(sizes.model, pick_dtype(sizes.dtype, device), device))
    policies, rows = [plain, *(_blend_of(plain, count) for count in REWARD_COUNTS)], []
    for batch in BATCH_SIZES:
        engines = [_after_prefill(policy, batch, sizes) for policy in policies]
        turns = [[_seconds(engine, device) for engine in engines] for _ in range(sizes.completion_tokens)]
        alone, *blends = map(median, zip(*turns, strict=True))
        rows.append([batch, f"{1000 * alone:.3g}", *(f"{seconds / alone:.2f}" for seconds in blends)])
    caption = f"A decoding step after {sizes.prompt_tokens} tokens of prompt, median of {sizes.completion_tokens}"
    return Table(caption, ["Rows", "One policy (ms)", *(f"×, N = {count}" for count in REWARD_COUNTS)], rows)


def _blend_of(plain: Policy, count: int) -> Policy:
    names = tuple(f"r{index}" for index in range(count))
    config = plain.config.model_copy(update={"blended": names, "default_weights": dict.fromkeys(names, 1.0)})
    adapters = RewardAdapters.untrained(plain.model, linear_layers(plain.model), count, TrainConfig.blend_rank, seed=0)
    return dataclasses.replace(plain, config=config, reward_adapters=adapters)


def _after_prefill(policy: Policy, batch: int, sizes: Sizes) -> Engine:
    prompts = random_prompts(batch, sizes.prompt_tokens, policy.vocabulary.size).tolist()
    weights = sample_weights(batch, len(policy.config.mixed), 0.5, seed=0).tolist()
    sampling = Sampling(max_new_tokens=sizes.completion_tokens + 1, ignore_eos=True)
    requests = [Request(tuple(ids), tuple(own), sampling) for ids, own in zip(prompts, weights, strict=True)]
    engine = policy.engine_for(requests, max_batch_size=batch)
    for request in requests:
        engine.add(request)
    engine.step()
    return engine


def _seconds(engine: Engine, device: torch.device) -> float:
    start = time.perf_counter()
    engine.step()
    machine.wait_for(device)
    return time.perf_counter() - start
