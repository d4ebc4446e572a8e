"""The loop that RL, distillation and the warm start share: steps, logs, checkpoints and resuming."""

import copy
import dataclasses
import importlib.util
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import set_seed
from datasets import Dataset
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from prism_infer import Policy, PolicyConfig, PrismError
from prism_infer.internal import (
    NotFinite,
    blame,
    copy_model,
    derive_seed,
    load_tokenizer,
    read_config,
    set_template,
    weights_fingerprint,
)
from prism_train.data.prompts import Prompts, prompt_limit
from prism_train.learner.learner import Learner
from prism_train.ranks.cluster import SHARED_ERRORS, Cluster
from prism_train.rollout.rollouts import Rollouts
from prism_train.rollout.sampling import Sampler
from prism_train.run.callbacks import Callbacks
from prism_train.run.checkpoint import load_checkpoint, save_checkpoint
from prism_train.run.folder import RunFolder
from prism_train.run.identity import RunIdentity, config_fingerprint
from prism_train.run.metrics import Metrics, mean_metrics
from prism_train.run.record import next_record, start_time
from prism_train.run.starting_point import Start, StartingPoint
from prism_train.run.step_bar import StepBar
from prism_train.run.trackers import tracking
from prism_train.settings.config import TrainConfig

_OF_THE_MODEL = ("base_model", "base_revision", "base_fingerprint", "text_only_base")


def _with_prompting_of(earlier: PolicyConfig | None, config: TrainConfig) -> TrainConfig:
    """A run prompts as the policy that it starts from did, unless it says otherwise."""
    names = [name for name in ("tools", "raw_prompts") if earlier and getattr(config, name) is None]
    return dataclasses.replace(config, **{name: getattr(earlier, name) for name in names})


class SaveFailed(PrismError):
    """One rank alone may raise it, so nothing that takes them all may follow."""


class Loop(ABC):
    """Checks its data when built; `train` loads the model. Every random draw follows from the seed and the step."""

    kind: str
    merge = True  # whether the saved policy is a whole model even under LoRA

    def __init__(
        self, model: Start | StartingPoint, dataset: Dataset, config: TrainConfig, *, inserted: int = 0
    ) -> None:
        """`inserted` is how many tokens a prefix adds to each prompt."""
        for tracker in config.trackers:
            if importlib.util.find_spec(tracker) is None:
                raise PrismError(f"report_to needs {tracker}: install prism-train's extra [{tracker}]")
        self.origin = origin = StartingPoint.of(model, config.model_revision, config.base_model)
        config = _with_prompting_of(origin.policy, config)
        self.model, self.config, self._inserted = origin.source, config, inserted
        self.callbacks = Callbacks()
        self.cluster, self.folder = Cluster(config), RunFolder(config.output_dir)
        self.folder.check_ours()
        self.started = self.cluster.on_main(lambda: start_time(self.folder))
        self.sampler = Sampler(config, self.cluster)
        self.tokenizer = self._load_tokenizer()
        self.prompts = self.encode(dataset)
        self.steps = config.steps_for(len(self.prompts.numbers))
        self.config = config = dataclasses.replace(config, max_steps=self.steps)
        self.identity = RunIdentity(
            kind=self.kind,
            model=self.model,
            model_revision=origin.revision,
            weights=self.cluster.on_main(lambda: weights_fingerprint(self.model)),
            model_config=config_fingerprint(self.model),
            data=self.prompts.fingerprint,
            tokens=self.prompts.token_fingerprint,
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

    @cached_property
    def model_config(self) -> PreTrainedConfig:
        source, revision = self.origin.architecture
        with blame(f"cannot load the config of model {source!r}"):
            return AutoConfig.from_pretrained(
                source, revision=revision, trust_remote_code=self.config.trust_remote_code
            )

    def encode(self, dataset: Dataset) -> Prompts:
        config = self.config
        prompts = Prompts(
            dataset,
            self.tokenizer,
            max_length=prompt_limit(
                self.model_config, config.max_completion_length + self._inserted, config.max_prompt_length
            ),
            drop_overlong=config.overlong_prompts == "drop",
            tools_column=config.tools_column,
            tools=config.tools,
            raw=config.raw_prompts,
            today=self.started,
        )
        self.sampler.longest_prompt = max(self.sampler.longest_prompt, prompts.longest)
        return prompts

    def load_start(self, origin: StartingPoint) -> Policy:
        """A policy as it was saved, or one branch around any other model, loaded as the last checkpoint had it."""
        cluster, saved, trust = self.cluster, self.folder.policy, self.config.trust_remote_code
        options: dict[str, Any] = {"dtype": cluster.dtype, "device": cluster.device, "trust_remote_code": trust}
        if origin.policy and not origin.lasts:
            return Policy.from_pretrained(origin.source, base_model=self.config.base_model, **options)
        if origin.base:
            model = origin.merged_adapter(cluster.dtype, trust_remote_code=trust).to(cluster.device)
            policy = Policy.from_model(model, self.tokenizer)
            policy.config = policy.config.model_copy(update={"base_revision": origin.base[1]})
            return policy
        text_only = saved.exists() and read_config(saved, whole=False).text_only_base
        return Policy.from_base(origin.source, revision=origin.revision, text_only=text_only, **options)

    def untrained(self, start: Policy, rewards: Sequence[str] | None = None, **options: Any) -> Policy:
        """Around the model of `start`, and prompted as this run prompts."""
        policy = Policy.from_model(start.model, self.tokenizer, rewards, **options)
        fields = {name: getattr(start.config, name) for name in _OF_THE_MODEL}
        fields |= {name: getattr(self.config, name) for name in ("tools_column", "tools", "raw_prompts")}
        stops = tuple(sorted({*policy.config.stop_token_ids, *start.config.stop_token_ids}))
        policy.config = policy.config.model_copy(update=fields | {"stop_token_ids": stops})
        return policy

    def _load_tokenizer(self) -> PreTrainedTokenizerBase:
        (source, revision), config = self.origin.tokenizer_source, self.config
        if config.raw_prompts and (config.system_prompt or config.chat_template_kwargs):
            raise PrismError("a raw prompt meets no template; leave system_prompt and chat_template_kwargs out")
        tokenizer = load_tokenizer(source, revision=revision, trust_remote_code=config.trust_remote_code)
        set_template(tokenizer, config.chat_template, config.system_prompt, config.chat_template_kwargs)
        return tokenizer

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
            done = cluster.on_main(lambda: self.folder.open(self._record_from))
            if done < self.steps:
                learner = self.start()
                self.sampler.update_gb = learner.update_gb
                if done:
                    with blame(f"cannot resume from {self.folder.checkpoint(done)}; remove it to use an earlier one"):
                        self.load_state_dict(load_checkpoint(self.folder.checkpoint(done), learner))
                with cluster.interrupts.deferred(), tracking(cluster, config, self.identity, self.started, done):
                    self._run(learner, done)
        finally:
            self.folder.close()
            self.sampler.release()
            cluster.accelerator.free_memory()
        return self.folder.policy

    def _record_from(self, step: int) -> Mapping[str, Any]:
        return next_record(self.folder, step, self.identity, self.reward_references, self.prompts, self.started)

    def _run(self, learner: Learner, done: int) -> None:
        cluster, callbacks = self.cluster, self.callbacks
        callbacks.begin(cluster, self.config, learner.backbone.model, self.tokenizer, len(self.prompts.numbers), done)
        with StepBar(self.kind, done, self.steps, show=self.config.progress and cluster.is_main) as bar:
            for step in range(done + 1, self.steps + 1):
                self._step(learner, step)
                with self._saving_on_stop(learner, step):
                    stops = self._finish_step(learner, step)
                    cluster.on_main(lambda: bar.show(self.metrics))
                    if any(cluster.gather(cluster.interrupts.requested)) and step < self.steps:
                        raise KeyboardInterrupt
                if stops:
                    break
        callbacks.call("on_train_end")

    def _step(self, learner: Learner, step: int) -> None:
        config = self.config
        set_seed(derive_seed(config.seed, step, self.cluster.rank) % 2**32)  # for dropout, and rewards that draw
        self.metrics, cpu_start = {"step": step}, time.process_time()
        with self.timed("step"), self._saving_on_stop(learner, step - 1):
            self.callbacks.call("on_step_begin")
            rollouts = self.collect(learner, step)
            with self.timed("update"):
                count = config.prompts_per_step // config.prompts_per_update
                parts = [self.prepare(learner, part) for part in rollouts.mini_batches(count)]
                updates = [learner.update(part, step) for _ in range(config.num_iterations) for part in parts]
        self.metrics |= mean_metrics(updates) | {"learning_rate": learner.learning_rate(step)}
        self.metrics["time/cpu_s"] = time.process_time() - cpu_start

    def _finish_step(self, learner: Learner, step: int) -> bool:
        """Returns whether the run ends here. The checkpoint comes before the evaluation, which may be killed."""
        config, cluster, callbacks = self.config, self.cluster, self.callbacks
        cluster.on_main(lambda: self.folder.append("metrics.jsonl", [self.metrics]))
        wanted = callbacks.end_step(step, self.metrics)
        last = step == self.steps or wanted.should_training_stop
        if last or wanted.should_save or step % config.save_steps == 0:
            self._checkpoint(learner, step, self.state_dict(), keep=config.save_total_limit)
            callbacks.call("on_save")
        if (last or wanted.should_evaluate or step % config.eval_steps == 0) and (
            scores := self.evaluate(learner, step)
        ):
            self.metrics |= scores
            cluster.on_main(lambda: self.folder.amend_metrics(self.metrics))
            if last := callbacks.call("on_evaluate", metrics=scores).should_training_stop or last:
                self._checkpoint(learner, step, self.state_dict(), keep=config.save_total_limit)
        present = {name: value for name, value in self.metrics.items() if value is not None}
        cluster.on_main(lambda: cluster.accelerator.log(present, step=step))
        return last

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.cluster.device.type == "cuda":
            torch.cuda.synchronize()
        self.metrics[f"time/{phase}_s"] = time.perf_counter() - start

    @contextmanager
    def _saving_on_stop(self, learner: Learner, step: int) -> Iterator[None]:
        """Whatever ends this stretch, go back to its start, which is the end of `step`, and save that."""
        state = copy.deepcopy(self.state_dict())
        learner.mark()
        try:
            yield
        except BaseException as error:
            # Saving takes every rank. Weights that cannot decode must not replace the last that could.
            together = self.cluster.size == 1 or isinstance(error, SHARED_ERRORS)
            at_once = self.cluster.interrupts.insisted
            if together and not at_once and not isinstance(error, NotFinite | SaveFailed) and learner.rewind():
                # The checkpoint before it stays, since these weights may be what went wrong.
                self._checkpoint(learner, step, state, keep=max(2, self.config.save_total_limit))
                if isinstance(error, KeyboardInterrupt):
                    raise KeyboardInterrupt(f"Stopped after step {step}. Run the same command to resume.") from None
            raise

    def _checkpoint(self, learner: Learner, step: int, state: Mapping[str, Any], *, keep: int) -> None:
        cluster, folder = self.cluster, self.folder
        if step == 0 or cluster.on_main(lambda: step in folder.saved_steps()):
            return
        try:
            with blame(f"cannot save step {step} in {folder.path} (is the disk full?); earlier checkpoints are whole"):
                cluster.on_main(folder.begin_checkpoint)
                save_checkpoint(folder.partial, step, learner, state, cluster, merge=self.merge)
                cluster.gather(None)  # every rank's shard is written
                cluster.on_main(lambda: folder.commit_checkpoint(step, keep))
        except PrismError as error:
            raise SaveFailed(str(error)) from error
        finally:
            if cluster.is_main:
                folder.discard(folder.partial)
