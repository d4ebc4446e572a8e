"""The loop that RL, distillation and the warm start share: steps, logs, checkpoints and resuming."""

import dataclasses
import importlib.util
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import set_seed
from datasets import Dataset
from transformers import AutoConfig, PreTrainedModel

from prism_infer import PrismError
from prism_infer.internal import Location, blame, copy_model, derive_seed, exact_revision, load_tokenizer, source_name
from prism_rewards import RewardError
from prism_train.data.prompts import Prompts, prompt_limit
from prism_train.display.progress import progress_bar
from prism_train.learner.learner import Learner
from prism_train.ranks.cluster import Cluster
from prism_train.rollout.rollouts import Rollouts
from prism_train.rollout.sampling import Sampler
from prism_train.run.checkpoint import load_checkpoint, save_checkpoint
from prism_train.run.folder import RunFolder
from prism_train.run.identity import RunIdentity
from prism_train.run.metrics import Metrics, mean_metrics, status_line
from prism_train.settings.config import TrainConfig


class Loop(ABC):
    """Checks its data when built; `train` loads the model. Every random draw follows from the seed and the step."""

    kind: str
    merge = True  # whether the saved policy is a whole model even under LoRA

    def __init__(self, model: Location, dataset: Dataset, config: TrainConfig, *, inserted: int = 0) -> None:
        """`inserted` is how many tokens a prefix adds to each prompt."""
        for tracker in config.report_to:
            if importlib.util.find_spec(tracker) is None:
                raise PrismError(f"report_to needs {tracker}: install prism-train's extra [{tracker}]")
        self.model, self.config, self._inserted = source_name(model), config, inserted
        self.cluster, self.folder = Cluster(config), RunFolder(config.output_dir)
        self.sampler = Sampler(config, self.cluster)
        self.hub_options: dict[str, Any] = {
            "revision": exact_revision(self.model, config.model_revision),
            "trust_remote_code": config.trust_remote_code,
        }
        self.tokenizer = load_tokenizer(self.model, **self.hub_options)
        self.prompts = self.encode(dataset)
        self.steps = config.steps_for(len(self.prompts.numbers))
        self.config = config = dataclasses.replace(config, max_steps=self.steps)
        self.identity = RunIdentity(
            kind=self.kind,
            model=self.model,
            model_revision=self.hub_options["revision"],
            data=self.prompts.fingerprint,
            ranks=self.cluster.size,
            settings=config.resolved() | {"dtype": str(self.cluster.dtype).removeprefix("torch.")},
        )
        self.reward_references: dict[str, Any] = {}
        self.metrics: Metrics = {}

    @abstractmethod
    def start(self) -> Learner:
        """Load the policy of step 0."""

    @abstractmethod
    def collect(self, learner: Learner, step: int) -> Rollouts:
        """This rank's share of a step. May add to `self.metrics`."""

    def prepare(self, learner: Learner, rollouts: Rollouts) -> Rollouts:
        """Add what the objective needs from before the step's first update."""
        return rollouts

    def evaluate(self, learner: Learner, step: int) -> Metrics:
        return {}

    def state_dict(self) -> Mapping[str, Any]:
        """What a checkpoint must hold besides the learner."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        assert not state

    def architecture(self) -> tuple[str, str | None]:
        """The model, and its revision, whose config.json describes what is trained."""
        return self.model, self.hub_options["revision"]

    def encode(self, dataset: Dataset) -> Prompts:
        config, (source, revision) = self.config, self.architecture()
        with blame(f"cannot load the config of model {source!r}"):
            model = AutoConfig.from_pretrained(source, **self.hub_options | {"revision": revision})
        limit = prompt_limit(model, config.max_completion_length + self._inserted, config.max_prompt_length)
        return Prompts(dataset, self.tokenizer, max_length=limit, drop_overlong=config.overlong_prompts == "drop")

    def frozen_copy(self, model: PreTrainedModel) -> PreTrainedModel:
        """A copy that training `model` leaves alone. It takes no memory where those weights stay as they are."""
        shares = self.config.lora_rank and self.config.distributed == "ddp"
        return copy_model(model, (lambda data: data) if shares else torch.clone)

    def train(self) -> Path:
        """Run or resume to `max_steps`, and return the folder of the saved policy."""
        config, cluster = self.config, self.cluster
        completions = config.prompts_per_update // cluster.size * config.num_generations
        if (config.gradient_accumulation_steps or 1) > completions:
            raise PrismError(f"gradient_accumulation_steps must be at most a rank's {completions} completions")
        try:
            done = cluster.on_main(lambda: self.folder.open(self.identity, self.reward_references))
            if done < self.steps:
                learner = self.start()
                if done:
                    with blame(f"cannot resume from {self.folder.checkpoint(done)}; remove it to use an earlier one"):
                        self.load_state_dict(load_checkpoint(self.folder.checkpoint(done), learner))
                with cluster.interrupts.deferred(), self._trackers(done):
                    self._run(learner, done)
        finally:
            self.folder.close()
            cluster.accelerator.free_memory()
        return self.folder.policy

    def _run(self, learner: Learner, done: int) -> None:
        config, cluster = self.config, self.cluster
        with progress_bar(show=config.progress and cluster.is_main) as bar:
            task = bar.add_task(self.kind, total=self.steps, completed=done, status="")
            latest: Metrics = {}  # so that the last evaluation stays on the line
            for step in range(done + 1, self.steps + 1):
                self._step(learner, step)
                last = step == self.steps
                with self._saving_on_stop(learner, step):
                    try:
                        if last or step % config.eval_steps == 0:
                            self.metrics.update(self.evaluate(learner, step))
                    finally:
                        self._log(step)
                    if any(cluster.gather(cluster.interrupts.requested)) and not last:
                        raise KeyboardInterrupt
                if last or step % config.save_steps == 0:
                    self._checkpoint(learner, step)
                latest |= self.metrics
                bar.update(task, completed=step, status=status_line(latest))
                due = last or step % max(1, self.steps // 20) == 0 or "time/eval_s" in self.metrics
                if due and not (bar.disable or bar.console.is_terminal):
                    left = f"{bar.tasks[0].time_remaining or 0:.0f} s left"
                    bar.console.out(f"step {step}/{self.steps}  {left}  {status_line(latest)}")

    def _step(self, learner: Learner, step: int) -> None:
        config = self.config
        set_seed(derive_seed(config.seed, step, self.cluster.rank) % 2**32)  # for dropout, and rewards that draw
        self.metrics = {"step": step}
        with self.timed("step"):
            with self._saving_on_stop(learner, step - 1):
                rollouts = self.collect(learner, step)
            with self.timed("update"):
                count = config.prompts_per_step // config.prompts_per_update
                parts = [self.prepare(learner, part) for part in rollouts.mini_batches(count)]
                updates = [learner.update(part, step) for _ in range(config.num_iterations) for part in parts]
        self.metrics |= mean_metrics(updates) | {"learning_rate": learner.learning_rate(step)}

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
                save_checkpoint(folder.partial, learner, self.state_dict(), cluster, merge=self.merge)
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
    def _trackers(self, done: int) -> Iterator[None]:
        accelerator, path = self.cluster.accelerator, self.folder.path.resolve()
        run_id, settings = f"{derive_seed(str(path), self.identity.inputs()):x}", dict(self.identity.settings)
        options = {
            "tensorboard": {"purge_step": done + 1},
            "wandb": {"id": run_id, "resume": "allow", "name": path.name, "dir": str(path), "config": settings},
        }
        accelerator.init_trackers("prism", init_kwargs=options)
        try:
            yield
        finally:
            for tracker in accelerator.trackers:  # not end_training, which would also end the process group
                tracker.finish()
