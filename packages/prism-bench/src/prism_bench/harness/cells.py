"""A cell is one unit of work. Its folder is named by a hash of its config, and `result.json` marks it done."""

import hashlib
import json
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from datasets import Dataset

from prism_bench.evaluation import evaluate
from prism_bench.miniature.model import pretrain
from prism_bench.speed.decode import measure_decoding
from prism_infer import Sampling
from prism_infer.internal import write_atomically
from prism_rewards import load_reward
from prism_train import TrainConfig, Trainer, load_table
from prism_train.internal import RunFolder, RunIdentity, WarmStart, hold_out, load_any


@dataclass(frozen=True, eq=False)
class Cell:
    """`model` is a model's name, or the cell that makes the model."""

    kind: str
    label: str
    spec: dict[str, Any]
    model: "Cell | str | None" = None

    @property
    def trains(self) -> bool:
        return self.kind in ("warm", "train")

    @cached_property
    def name(self) -> str:
        model = self.model.name if isinstance(self.model, Cell) else self.model
        key = self._run_key(str(model)) if self.trains else [self.spec, model]
        return f"{self.kind}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:12]}"

    def _run_key(self, model: str) -> list[Any]:
        """The same run as the trainer defines it, taken equally far, on the same device and with the same monitors."""
        spec, settings = self.spec, self.spec["config"]
        identity = RunIdentity(
            kind=self.kind,
            model=model,
            model_revision=settings["model_revision"],
            data=spec["data"],
            rewards=[list(spec.get("rewards", {}).items()), spec.get("reward_files")],
            settings=settings,
        )
        return [
            identity.fingerprint,
            settings["max_steps"],
            settings["num_train_epochs"],
            settings["use_cpu"],
            spec.get("monitors"),
        ]


def load_rows(data: dict[str, Any]) -> Dataset:
    """With `held_out`, a fixed part of the training rows is the validation set and the rest is trained on."""
    table = load_table(data["dataset"], prompt_column=data["prompt_column"], **data["args"])
    if not data.get("held_out"):
        return table
    rest, validation = hold_out(table, min(data["held_out"], len(table) // 4))
    return rest if data["part"] == "train" else validation


def _compute(kind: str, spec: dict[str, Any], model: str, folder: Path) -> dict[str, Any]:
    if kind == "pretrain":
        return {"model": pretrain(folder, **spec["settings"]).relative_to(folder).as_posix()}
    if kind == "speed":
        return measure_decoding(model, **spec)
    if kind == "eval":
        rewards = {name: load_reward(reward) for name, reward in spec["rewards"].items()}
        policy = load_any(model, dtype=spec["dtype"], device="cpu" if spec["use_cpu"] else None)
        sampling, file = Sampling(**spec["sampling"]), folder / "completions.jsonl"
        return evaluate(policy, load_rows(spec["data"]), rewards, spec["measure"], sampling, file, **spec["options"])
    config = TrainConfig(
        **spec["config"] | {"output_dir": str(folder / "run"), "progress": False, "save_total_limit": 1}
    )
    if kind == "warm":
        WarmStart(model, load_rows(spec["data"]), config).train()
        return {"model": "run/policy"}
    Trainer(model, spec["rewards"], load_rows(spec["data"]), config, monitors=spec["monitors"]).train()
    steps = RunFolder(config.output_dir).metrics()
    curves = {name: [step[f"rewards/{name}/mean"] for step in steps] for name in spec["rewards"]}
    return {"model": "run/policy", "curves": curves, "seconds": sum(step["time/step_s"] for step in steps)}


def compute(folder: Path) -> None:
    """Do the work that the folder's `cell.json` describes. Under a launcher, every rank calls this."""
    cell = json.loads((folder / "cell.json").read_bytes())
    result = _compute(cell["kind"], cell["spec"], cell["model"], folder)
    write_atomically(folder / "result.json", json.dumps(result) + "\n")


if __name__ == "__main__":
    compute(Path(sys.argv[1]))
