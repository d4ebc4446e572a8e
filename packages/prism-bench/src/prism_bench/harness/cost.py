"""What a plan will take, from its settings, its data's row counts and its models' shapes."""

import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from prism_bench.harness.cells import Cell, load_rows
from prism_bench.miniature.model import make_config
from prism_train import TrainConfig
from prism_train.internal import DEFAULT_BUDGET

TEXT_BYTES = 4  # per token of a saved reply
CHECKPOINT_BYTES = 2 * 16  # per trained weight: it, Adam's two moments and the policy's copy; twice while saving


@dataclass
class Cost:
    """Upper bounds, as if every reply ran to its limit. `unknown` counts cells whose model or data is out of reach."""

    training_tokens: int = 0
    evaluation_tokens: int = 0
    kept_bytes: int = 0
    scratch_bytes: int = 0
    unknown: int = 0

    def __str__(self) -> str:
        lines = [
            f"Tokens: at most {self.training_tokens:,} in training and {self.evaluation_tokens:,} in evaluation.",
            f"Disk: about {self.kept_bytes / 1e9:.3g} GB is kept, and each run in progress takes up to "
            f"{self.scratch_bytes / 1e9:.3g} GB more. Downloaded models and data come on top.",
        ]
        if self.unknown:
            lines.append(f"These figures are incomplete for {self.unknown} cells, whose model or data is missing.")
        return "\n".join(lines)


def cost_of(cells: Iterable[Cell]) -> Cost:
    cost, row_count = Cost(), functools.cache(_row_count)
    for cell in cells:
        if "data" not in cell.spec:
            continue
        rows = row_count(json.dumps(cell.spec["data"]))
        if cell.trains:
            _add_run(cost, cell, rows)
        elif cell.kind == "calibrate":
            cost.evaluation_tokens += cell.spec["options"].get("budget", DEFAULT_BUDGET) * cell.spec["max_new_tokens"]
        elif rows is None:
            cost.unknown += 1
        else:
            tokens = min(rows, cell.spec["options"].get("limit") or rows) * cell.spec["sampling"]["max_new_tokens"]
            cost.evaluation_tokens += tokens
            cost.kept_bytes += TEXT_BYTES * tokens
    return cost


def _add_run(cost: Cost, cell: Cell, rows: int | None) -> None:
    config, model = TrainConfig(**cell.spec["config"]), _empty_model(cell.model)
    cost.unknown += model is None or rows is None
    if cell.kind == "train" and (rows is not None or config.max_steps):
        completions = config.steps_for(rows or 0) * config.prompts_per_step * config.num_generations
        cost.training_tokens += completions * config.max_completion_length
    if model is not None:
        trained = _lora_weights(model, config) if config.lora_rank else model.num_parameters()
        adapter = config.lora_rank and cell.kind == "train"
        cost.kept_bytes += 4 * (trained if adapter else model.num_parameters())
        cost.scratch_bytes = max(cost.scratch_bytes, CHECKPOINT_BYTES * trained)


def _lora_weights(model: Any, config: TrainConfig) -> int:
    targets = config.lora_target_modules
    return sum(
        config.lora_rank * sum(layer.weight.shape)
        for name, layer in model.base_model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and (targets is None or name.rpartition(".")[2] in targets)
    )


def _row_count(data: str) -> int | None:
    try:
        return len(load_rows(json.loads(data)))
    except (OSError, ValueError):
        return None


@functools.cache
def _empty_model(source: Cell | str) -> Any:
    """The architecture without its weights, or None if it cannot be reached."""
    if isinstance(source, Cell) and source.kind != "pretrain":
        return _empty_model(source.model)
    try:
        if isinstance(source, Cell):
            config = make_config(source.spec["settings"]["hidden_size"], source.spec["settings"]["layers"])
        else:
            config = AutoConfig.from_pretrained(source)
    except (OSError, ValueError):
        return None
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)
