"""A cell is one unit of work. Its folder is named by a hash of all that decides it, and `result.json` marks it done."""

import hashlib
import json
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from datasets import Dataset

from prism_bench.evaluation import evaluate, prompt_as
from prism_bench.miniature.model import pretrain
from prism_bench.rivals import Ensemble, soup
from prism_bench.speed.decode import measure_decoding
from prism_infer import Sampling
from prism_infer.internal import write_atomically
from prism_rewards import load_reward
from prism_train import TrainConfig, Trainer, calibrate, load_table
from prism_train.internal import Decoder, Prompts, RunFolder, RunIdentity, WarmStart, hold_out, load_any


@dataclass(frozen=True, eq=False)
class Cell:
    """Args:
    kind: pretrain, warm, train, calibrate, eval or speed.
    spec: what to do. Its `fingerprints` stand for the code, models and files behind the names in it.
    model: a model's name, or the cell that makes the model.
    peers: the other runs of a soup or an ensemble.
    """

    kind: str
    label: str
    spec: dict[str, Any]
    model: "Cell | str | None" = None
    peers: tuple["Cell", ...] = ()

    @property
    def trains(self) -> bool:
        return self.kind in ("warm", "train")

    @property
    def needs(self) -> list["Cell"]:
        return [cell for cell in (self.model, *self.peers) if isinstance(cell, Cell)]

    @cached_property
    def name(self) -> str:
        """Data counts by its rows, so it may move."""
        spec, models = dict(self.spec), [cell.name for cell in self.needs]
        if "data" in spec:
            spec["data"] = [spec["data"].get(key) for key in ("rows", "held_out", "part")]
        if self.trains:
            spec["config"] = _run_key(self.kind, spec["config"])
        return f"{self.kind}-{hashlib.sha256(json.dumps([spec, models]).encode()).hexdigest()[:12]}"


def _run_key(kind: str, settings: dict[str, Any]) -> list[Any]:
    """The same settings as the trainer defines that, taken equally far, on the same device and the same prompts."""
    identity = RunIdentity(kind=kind, model="", model_revision=None, data=None, settings=settings)
    others = ("max_steps", "num_train_epochs", "use_cpu", "chat_template", "raw_prompts", "callbacks")
    return [identity.fingerprint, *(settings[name] for name in others)]


def load_source(source: Mapping[str, Any]) -> Dataset:
    return load_table(source["dataset"], prompt_column=source["prompt_column"], **source["args"])


def load_rows(data: Mapping[str, Any]) -> Dataset:
    """With `held_out`, a fixed part of the training rows is the validation set and the rest is trained on."""
    table = load_source(data)
    if not data.get("held_out"):
        return table
    rest, validation = hold_out(table, min(data["held_out"], len(table) // 4))
    return rest if data["part"] == "train" else validation


def _train(kind: str, spec: dict[str, Any], model: str, folder: Path) -> dict[str, Any]:
    own = {"output_dir": str(folder / "run"), "progress": False, "save_total_limit": 1}
    config, rows = TrainConfig(**spec["config"] | own), load_rows(spec["data"])
    if kind == "warm":
        WarmStart(model, rows, config).train()
        return {"model": "run/policy"}
    Trainer(model, spec["rewards"], rows, config, monitors=spec["monitors"]).train()
    steps = RunFolder(config.output_dir).metrics()
    return {
        "model": "run/policy",
        "curves": {name: [step[f"rewards/{name}/mean"] for step in steps] for name in spec["rewards"]},
        "rollouts": len(steps) * config.prompts_per_step * config.num_generations,
        "cpu_s": sum(step["time/cpu_s"] for step in steps),
    }


def _calibrate(spec: dict[str, Any], model: str) -> dict[str, Any]:
    start, table = time.process_time(), load_rows(spec["data"])
    policy = load_any(model, **spec["loading"])
    fitting = Prompts.for_policy(
        table, policy, spec["max_new_tokens"], most=spec["max_prompt_length"], drop_overlong=True
    )
    del policy
    rows, options = table.select(fitting.numbers), spec["options"] | spec["loading"]
    found = calibrate(model, dataset=rows, rewards=spec["rewards"], save=False, **options)
    return {"strength": found.strength, "rollouts": found.rollouts, "cpu_s": time.process_time() - start}


def _evaluate(spec: dict[str, Any], models: Sequence[str], folder: Path) -> dict[str, Any]:
    rewards = {name: load_reward(reward) for name, reward in spec["rewards"].items()}
    policies, batch = [load_any(model, **spec["loading"]) for model in models], spec["max_batch_size"]
    if spec["prompting"]:
        prompt_as(policies[0], spec["prompting"])
    decoder: Decoder
    if "ensemble" in spec:
        decoder = Ensemble(policies, spec["ensemble"], batch)
    else:
        decoder = Decoder(soup(policies, spec["soup"]) if "soup" in spec else policies[0], batch)
    sampling, file = Sampling(**spec["sampling"]), folder / "completions.jsonl"
    return evaluate(decoder, load_rows(spec["data"]), rewards, spec["measure"], sampling, file, **spec["options"])


def _compute(kind: str, spec: dict[str, Any], models: Sequence[str], folder: Path) -> dict[str, Any]:
    if kind == "pretrain":
        return {"model": pretrain(folder, **spec["settings"]).relative_to(folder).as_posix()}
    if kind == "speed":
        return measure_decoding(models[0], **spec["options"])
    if kind == "calibrate":
        return _calibrate(spec, models[0])
    return _evaluate(spec, models, folder) if kind == "eval" else _train(kind, spec, models[0], folder)


def compute(folder: Path) -> None:
    """Do the work that the folder's `cell.json` describes. Under a launcher, every rank calls this."""
    cell = json.loads((folder / "cell.json").read_bytes())
    result = _compute(cell["kind"], cell["spec"], cell["models"], folder)
    write_atomically(folder / "result.json", json.dumps(result) + "\n")


if __name__ == "__main__":
    compute(Path(sys.argv[1]))
