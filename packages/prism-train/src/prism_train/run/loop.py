"""The loop that RL, distillation and the warm start share: steps, logs, checkpoints and resuming."""

import dataclasses
import importlib.util
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import set_seed
from datasets import Dataset
from transformers import AutoConfig, PreTrainedModel

from prism_infer import Policy, PrismError
from prism_infer.engine.request import derive_seed
from prism_infer.errors import blame
from prism_infer.model.loading import Location, copy_model, exact_revision, load_tokenizer, source_name
from prism_rewards import RewardError
from prism_train.data.prompts import Prompts, prompt_limit
from prism_train.learner.learner import Learner
from prism_train.learner.objectives import Objective
from prism_train.ranks.cluster import Cluster
from prism_train.ranks.interrupts import Interrupts
from prism_train.rollout.rollouts import Rollouts
from prism_train.run.folder import RunFolder
from prism_train.run.metrics import Metrics, progress_bar, status_line
from prism_train.settings.config import TrainConfig


class Loop(ABC):
    """Checks its data when built; `train` loads the model. Every random draw follows from the seed and the step."""

    kind: str
    merge = True  # whether the saved policy is a whole model even under LoRA
    slice_prompts = 1  # in one forward pass, unless gradient_accumulation_steps is given

    def __init__(self, model: Location, dataset: Dataset, config: TrainConfig) -> None:
        for tracker in config.report_to:
            if importlib.util.find_spec(tracker) is None:
                raise PrismError(f"report_to needs {tracker}: install prism-train's extra [{tracker}]")
        self.model, self.config = source_name(model), config
        self.cluster, self.folder, self.interrupts = Cluster(config), RunFolder(config.output_dir), Interrupts()
        self.hub_options: dict[str, Any] = {
            "revision": exact_revision(self.model, config.model_revision),
            "trust_remote_code": config.trust_remote_code,
        }
        self.tokenizer = load_tokenizer(self.model, **self.hub_options)
        self.prompts = self.encode(dataset)
        self.identity: dict[str, Any] = {
            "kind": self.kind,
            "model": self.model,
            "model revision": self.hub_options["revision"],
            "data fingerprint": self.prompts.fingerprint,
            "rank count": self.cluster.size,
        }
        self.reward_references: dict[str, Any] = {}
        self.metrics: Metrics = {}

    @abstractmethod
    def start(self) -> tuple[Policy, Objective]:
        """The policy at step 0, and what to minimise."""

    @abstractmethod
    def collect(self, learner: Learner, step: int) -> Rollouts:
        """This rank's share of a step. May add to `self.metrics`."""

    def evaluate(self, learner: Learner, step: int) -> Metrics:
        return {}

    def architecture(self) -> tuple[str, str | None]:
        """The model, and its revision, whose config.json describes what is trained."""
        return self.model, self.hub_options["revision"]

    def encode(self, dataset: Dataset) -> Prompts:
        config, (source, revision) = self.config, self.architecture()
        with blame(f"cannot load the config of model {source!r}"):
            model = AutoConfig.from_pretrained(source, **self.hub_options | {"revision": revision})
        limit = prompt_limit(model, config.max_completion_length, config.max_prompt_length)
        return Prompts(dataset, self.tokenizer, max_length=limit, drop_overlong=config.overlong_prompts == "drop")

    def frozen_copy(self, model: PreTrainedModel) -> PreTrainedModel:
        """A copy that training `model` leaves alone. It takes no memory where those weights stay as they are."""
        shares = self.config.lora_rank and self.config.distributed == "ddp"
        return copy_model(model, (lambda data: data) if shares else torch.clone)

    def train(self) -> Path:
        """Run or resume to `max_steps`, and return the folder of the saved policy."""
        config, cluster = self.config, self.cluster
        completions = config.prompts_per_step // cluster.size * config.num_generations
        if (config.gradient_accumulation_steps or 1) > completions:
            raise PrismError(f"gradient_accumulation_steps must be at most a rank's {completions} completions a step")
        resolved = dataclasses.asdict(config) | {
            "learning_rate": config.backbone_learning_rate,
            "update": config.rule if config.method == "prism" else None,
            "dtype": str(cluster.dtype).removeprefix("torch."),
        }
        try:
            done = cluster.on_main(lambda: self.folder.open(resolved, self.identity, self.reward_references))
            if done < config.max_steps:
                learner = Learner(*self.start(), config, cluster, self.slice_prompts)
                if done:
                    with blame(f"cannot resume from {self.folder.checkpoint(done)}; remove it to use an earlier one"):
                        learner.load(self.folder.checkpoint(done))
                with self.interrupts.deferred(), self._trackers(resolved, done):
                    self._run(learner, done)
        finally:
            self.folder.close()
            cluster.accelerator.free_memory()
        return self.folder.policy

    def _run(self, learner: Learner, done: int) -> None:
        config, cluster = self.config, self.cluster
        with progress_bar(show=config.progress and cluster.is_main) as bar:
            task = bar.add_task(self.kind, total=config.max_steps, completed=done, status="")
            for step in range(done + 1, config.max_steps + 1):
                set_seed(derive_seed(config.seed, step, cluster.rank) % 2**32)  # for rewards that draw at random
                self.metrics = {"step": step}
                with self.timed("step"):
                    with self._saving_on_stop(learner, step - 1):
                        rollouts = self.collect(learner, step)
                    with self.timed("update"):
                        self.metrics |= learner.update(rollouts, step)
                last = step == config.max_steps
                with self._saving_on_stop(learner, step):
                    try:
                        if last or step % config.eval_steps == 0:
                            self.metrics.update(self.evaluate(learner, step))
                    finally:
                        self._log(step)
                    if any(cluster.gather(self.interrupts.requested)) and not last:
                        raise KeyboardInterrupt
                if last or step % config.save_steps == 0:
                    self._checkpoint(learner, step)
                bar.update(task, completed=step, status=status_line(self.metrics))
                if not (bar.disable or bar.console.is_terminal) and step % max(1, config.max_steps // 20) == 0:
                    left = f"{bar.tasks[0].time_remaining or 0:.0f} s left"
                    bar.console.out(f"step {step}/{config.max_steps}  {left}  {status_line(self.metrics)}")

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.cluster.device.type == "cuda":
            torch.cuda.synchronize()
        self.metrics[f"time/{phase}_s"] = time.perf_counter() - start

    @contextmanager
    def _saving_on_stop(self, learner: Learner, step: int) -> Iterator[None]:
        """For stretches in which the weights are exactly those after `step`."""
        try:
            yield
        except RewardError:
            self._checkpoint(learner, step)
            raise
        except KeyboardInterrupt:
            self._checkpoint(learner, step)
            raise KeyboardInterrupt(f"Stopped after step {step}. Run the same command to resume.") from None

    def _checkpoint(self, learner: Learner, step: int) -> None:
        cluster, folder = self.cluster, self.folder
        if step == 0 or cluster.on_main(lambda: step in folder.saved_steps()):
            return
        try:
            with blame(f"cannot save step {step} in {folder.path} (is the disk full?); earlier checkpoints are whole"):
                cluster.on_main(folder.begin_checkpoint)
                learner.save(folder.partial, merge=self.merge)
                cluster.gather(None)  # every rank's shard is written
                cluster.on_main(lambda: folder.commit_checkpoint(step, self.config.save_total_limit))
        finally:
            if cluster.is_main:
                folder.discard(folder.partial)

    def _log(self, step: int) -> None:
        if self.cluster.is_main:
            self.folder.append("metrics.jsonl", [self.metrics])
            self.cluster.accelerator.log({k: v for k, v in self.metrics.items() if v is not None}, step=step)

    @contextmanager
    def _trackers(self, resolved: dict[str, Any], done: int) -> Iterator[None]:
        accelerator, path = self.cluster.accelerator, self.folder.path.resolve()
        run_id = f"{derive_seed(str(path), self.identity):x}"
        options = {
            "tensorboard": {"purge_step": done + 1},
            "wandb": {"id": run_id, "resume": "allow", "name": path.name, "dir": str(path), "config": resolved},
        }
        accelerator.init_trackers("prism", init_kwargs=options)
        try:
            yield
        finally:
            for tracker in accelerator.trackers:  # not end_training, which would also end the process group
                tracker.finish()
