"""Time and memory of a training step, beside TRL's GRPOTrainer. Each trainer gets a fresh process."""

import importlib.util
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from datasets import Dataset

from prism_bench import machine
from prism_bench.speed.shapes import READABLE_IDS, model_to_time, random_prompts
from prism_bench.speed.sizes import Sizes
from prism_infer import PrismError
from prism_infer.internal import pick_device, pick_dtype
from prism_train import TrainConfig, Trainer
from prism_train.internal import RunFolder, Table

Timing = tuple[float, float, float]  # seconds a step, peak GB, mean completion length


def _inputs(sizes: Sizes) -> tuple[Dataset, dict[str, Callable[..., list[float]]]]:
    def make(modulus: int) -> Callable[..., list[float]]:
        return lambda completion_ids, **_: [float(sum(ids) % modulus) for ids in completion_ids]

    prompts = random_prompts(sizes.prompts * (sizes.steps + 1), sizes.prompt_tokens, READABLE_IDS).tolist()
    rows = [{"prompt": "".join(f"<{token}>" for token in prompt)} for prompt in prompts]
    return Dataset.from_list(rows), {f"r{i}": make(7 + i) for i in range(sizes.rewards)}


def _shared_settings(sizes: Sizes, folder: str) -> dict[str, Any]:
    return {
        "output_dir": folder,
        "max_steps": sizes.steps + 1,
        "num_generations": sizes.generations,
        "max_completion_length": sizes.completion_tokens,
        "gradient_accumulation_steps": sizes.prompts,
        "gradient_checkpointing": sizes.gradient_checkpointing,
        "learning_rate": 1e-5,
    }


def _ours(sizes: Sizes, folder: str, **settings: Any) -> Timing:
    dataset, rewards = _inputs(sizes)
    settings |= {
        "prompts_per_step": sizes.prompts,
        "lora_rank": sizes.lora_rank,
        "dtype": sizes.dtype,
        "progress": False,
    }
    prefix_length = 6 if settings["method"] == "prism" else None
    config = TrainConfig(**_shared_settings(sizes, folder), prefix_length=prefix_length, **settings)
    Trainer(sizes.model, rewards, dataset, config).train()
    steps = RunFolder(folder).metrics()[1:]
    lengths = fmean(step["completions/mean_length"] for step in steps)
    return median(step["time/step_s"] for step in steps), machine.peak_memory_gb(pick_device(None)), lengths


def _trl(sizes: Sizes, folder: str) -> Timing:
    from peft import LoraConfig
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    device, ends = pick_device(None), []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            machine.wait_for(device)
            ends.append(time.perf_counter())

    dataset, rewards = _inputs(sizes)
    dtype = pick_dtype(sizes.dtype, device)
    config = GRPOConfig(
        **_shared_settings(sizes, folder),
        per_device_train_batch_size=sizes.generations,
        multi_objective_aggregation="normalize_then_sum",
        model_init_kwargs={"dtype": dtype},
        bf16=dtype == torch.bfloat16,
        use_cpu=device.type == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = (
        LoraConfig(r=sizes.lora_rank, lora_alpha=2 * sizes.lora_rank, target_modules="all-linear")
        if sizes.lora_rank
        else None
    )
    trainer = GRPOTrainer(sizes.model, list(rewards.values()), config, dataset, peft_config=lora, callbacks=[Clock()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    lengths = fmean(log["completions/mean_length"] for log in trainer.state.log_history[1:-1])
    return median(b - a for a, b in pairwise(ends)), machine.peak_memory_gb(device), lengths


def compare(sizes: Sizes, cases: Mapping[str, tuple[dict[str, Any], dict[str, Any] | None]]) -> Table:
    """Each case is changes to `sizes`, and our settings or None for TRL. Ratios are to the first case."""
    timings: dict[str, Timing] = {}
    with tempfile.TemporaryDirectory() as scratch:
        device = torch.device("cpu")
        for part in model_to_time(sizes.model, pick_dtype(sizes.dtype, pick_device(None)), device):
            part.save_pretrained(Path(scratch, "model"))
        for index, (name, (changes, settings)) in enumerate(cases.items()):
            own = replace(sizes, model=str(Path(scratch, "model")), **changes)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                run: Callable[..., Timing] = _trl if settings is None else _ours
                timings[name] = pool.submit(run, own, str(Path(scratch, str(index))), **settings or {}).result()
    first = next(iter(timings.values()))
    rows = [
        [name, f"{seconds:.3g}", f"{seconds / first[0]:.2f}", f"{peak:.2f}", f"{peak / first[1]:.2f}", f"{length:.1f}"]
        for name, (seconds, peak, length) in timings.items()
    ]
    caption = (
        f"{sizes.model}, {sizes.prompts} × {sizes.generations} completions of {sizes.completion_tokens} tokens, "
        f"prompts of {sizes.prompt_tokens}, LoRA rank {sizes.lora_rank}, median of {sizes.steps} steps"
    )
    return Table(caption, ["Trainer", "Step (s)", "× first", "Peak GB", "× first", "Mean length"], rows)


def against_trl(sizes: Sizes, *, with_trl: bool = True) -> Table:
    if with_trl and importlib.util.find_spec("trl") is None:
        raise PrismError("this benchmark needs TRL: install prism-bench's extra [trl]")
    cases: dict[str, Any] = {"TRL, normalize_then_sum": ({}, None)} if with_trl else {}
    cases["ours, GDPO"] = ({}, {"method": "gdpo"})
    for name, update in (("PRISM", "branch"), ("frontier", "frontier")):
        cases[f"ours, {name}, N = {sizes.rewards}"] = ({}, {"method": "prism", "update": update})
    return compare(sizes, cases)


def scaling(sizes: Sizes, reward_counts: Sequence[int] = (1, 2, 4, 8)) -> Table:
    """PRISM, the costliest method, as rewards are added and at ten times the completion length."""
    branch, longer = {"method": "prism", "update": "branch"}, 10 * sizes.completion_tokens
    cases: dict[str, Any] = {f"N = {count}": ({"rewards": count}, branch) for count in reward_counts}
    cases[f"N = {reward_counts[0]}, {longer} tokens"] = (
        {"rewards": reward_counts[0], "completion_tokens": longer},
        branch,
    )
    return compare(sizes, cases)
