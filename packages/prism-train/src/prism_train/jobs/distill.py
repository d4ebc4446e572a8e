"""On-policy distillation of the mixture at one weighting into an ordinary Hugging Face model."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from datasets import Dataset

from prism_infer import Policy, PolicyConfig, PrismError
from prism_infer.internal import (
    ADAPTER_WEIGHTS,
    PREFIXES,
    Group,
    Location,
    Weights,
    blame,
    check_unused,
    export_model,
    find_base,
    locate,
    read_config,
    weights_fingerprint,
    write_atomically,
)
from prism_rewards import RewardSpec, load_reward
from prism_train.data.tables import hold_out
from prism_train.learner.frozen import Frozen
from prism_train.learner.learner import Learner
from prism_train.learner.micro_batch import micro_batches
from prism_train.learner.objectives import Imitate
from prism_train.learner.routing import Forward
from prism_train.rollout.rollouts import Rollouts
from prism_train.rollout.trial import try_policy
from prism_train.run.folder import EVAL_PROMPTS, RunFolder
from prism_train.run.loop import Loop
from prism_train.run.metrics import completion_metrics
from prism_train.run.saved import SavedRun
from prism_train.settings.config import TrainConfig
from prism_train.settings.distillation import DISTILL_DEFAULTS, DISTILL_LORA_LEARNING_RATE

SLICE_PROMPTS = 4  # a lone reply is too few tokens for efficient matrix products
REPORT_PROMPTS = 128


class Distiller(Loop):
    """The student starts as the teacher's backbone, so it has only the offsets' effect to learn."""

    kind = "distill"

    def __init__(
        self,
        teacher: Path,
        steering: Mapping[str, Any],
        dataset: Dataset,
        config: TrainConfig,
        base_model: Location | None = None,
    ) -> None:
        self.teacher_config, self._base_model = read_config(teacher), base_model
        config = dataclasses.replace(config, tools_column=self.teacher_config.tools_column)
        self.coefficients = self.teacher_config.coefficients(**steering)
        super().__init__(teacher, dataset, config, inserted=len(self.teacher_config.inserted_ids))
        offsets = hashlib.sha256((teacher / PREFIXES).read_bytes()).hexdigest()[:16]
        others = {"coefficients": self.coefficients, "teacher's offsets": offsets}
        self.identity = dataclasses.replace(self.identity, others=others)

    def architecture(self) -> tuple[str, str | None]:
        teacher = self.teacher_config
        return (
            find_base(teacher, Path(self.model), self._base_model)
            if ADAPTER_WEIGHTS in teacher.files
            else (self.model, None)
        )

    @property
    def origin(self) -> PolicyConfig:
        """The teacher's config, with an adapter's base model where it is now."""
        if ADAPTER_WEIGHTS not in self.teacher_config.files:
            return self.teacher_config
        return self.teacher_config.model_copy(update={"base_model": self.architecture()[0]})

    def load(self, source: Location) -> Policy:
        options: dict[str, Any] = {"base_model": self._base_model, "trust_remote_code": self.config.trust_remote_code}
        return Policy.from_pretrained(source, dtype=self.cluster.dtype, device=self.cluster.device, **options)

    @cached_property
    def teacher(self) -> Policy:
        """Loaded once, since its run may still be training. The report must be of the one that taught."""
        loaded = self.load(self.model)
        if weights_fingerprint(self.model) != self.identity.weights or loaded.config.step != self.teacher_config.step:
            raise PrismError(f"{self.model} was saved again while it loaded; run the command again")
        return loaded

    def start(self) -> Learner:
        loaded = self.teacher
        self.teacher = teacher = dataclasses.replace(loaded, model=self.frozen_copy(loaded.model))
        objective = Imitate(Frozen(teacher, self.coefficients, self.config.temperature))
        student = Policy.from_model(loaded.model, self.tokenizer)
        kept = {"stop_token_ids", "tools_column", "base_revision"}
        student.config = student.config.model_copy(update={name: getattr(teacher.config, name) for name in kept})
        return Learner(student, objective, self.config, self.cluster, slice_prompts=SLICE_PROMPTS)

    def collect(self, learner: Learner, step: int) -> Rollouts:
        numbers = self.prompts.for_step(step, self.config.prompts_per_step, self.config.seed)
        with self.timed("sample"), learner.policy() as student:
            samples = self.sampler.groups(student, self.prompts, numbers, step)
        self.metrics |= completion_metrics(samples.completions)
        return samples.rollouts(self.cluster)


def distill(
    policy: Location,
    out: Location,
    *,
    weights: Weights = None,
    gamma: float | None = None,
    strength: float | None = None,
    dataset: Dataset | None = None,
    eval_dataset: Dataset | None = None,
    rewards: Mapping[str, RewardSpec] | None = None,
    base_model: Location | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Write a plain model to `out`, and return a report of it beside its teacher on held-out prompts.

    Prompts, rewards, temperature and lengths default to those of the policy's run. `settings` are `TrainConfig`'s.
    The distillation's own run folder is `out/run`, and it resumes like any other.
    """
    out, run, teacher = Path(out).expanduser(), SavedRun(policy), locate(policy)
    own = RunFolder(out / "run")
    if not (own.started and own.record()["identity"]["kind"] == Distiller.kind):
        check_unused(out, besides=["run"])
    if dataset is None:
        dataset = run.prompts()
        eval_dataset = run.prompts(EVAL_PROMPTS) if eval_dataset is None else eval_dataset
    if dataset is None or len(dataset) < 2:
        raise PrismError(f"distilling {policy} needs two or more prompts; give a dataset")
    if eval_dataset is None:
        dataset, eval_dataset = hold_out(dataset, min(REPORT_PROMPTS, max(1, len(dataset) // 10)))
    if settings.get("num_train_epochs"):
        settings.setdefault("max_steps", None)
    settings = DISTILL_DEFAULTS | run.settings("temperature", "max_completion_length", "max_prompt_length") | settings
    if settings.get("lora_rank") != 0:
        settings.setdefault("learning_rate", DISTILL_LORA_LEARNING_RATE)
    steering = {"weights": weights, "gamma": gamma, "strength": strength}
    loop = Distiller(teacher, steering, dataset, TrainConfig(output_dir=str(out / "run"), **settings), base_model)
    held_out = loop.encode(eval_dataset)
    rows = {number: held_out.row(number) for number in held_out.numbers[:REPORT_PROMPTS]}
    specs = run.rewards(trusted=loop.config.trust_remote_code) if rewards is None else rewards
    scorers = {name: load_reward(spec) for name, spec in specs.items()}
    student = loop.train()

    def finish() -> dict[str, Any]:
        with blame(f"cannot write the model to {out}"):
            export_model(student, loop.origin, out, trust_remote_code=loop.config.trust_remote_code)
        report = _compare(loop, student, rows, scorers, steering)
        write_atomically(out / "distill_report.json", json.dumps(report, indent=2) + "\n")
        return report

    return loop.cluster.on_main(finish)


def _compare(
    loop: Distiller,
    student_folder: Path,
    rows: Mapping[int, Mapping[str, Any]],
    rewards: Mapping[str, Any],
    steering: Mapping[str, Any],
) -> dict[str, Any]:
    config, teacher, student = loop.config, loop.teacher, loop.load(student_folder)
    sampling = dataclasses.replace(config.sampling, seed=config.seed)
    options: dict[str, Any] = {"timeout_s": config.reward_timeout_s, "max_batch_size": config.max_batch_size}
    trials = {
        "teacher": try_policy(teacher, rows, rewards, sampling, **steering, **options),
        "student": try_policy(student, rows, rewards, sampling, **options),
    }
    groups = [Group(trial.prompt_ids, [trial.completion.token_ids]) for trial in trials["student"]]
    objective = Imitate(Frozen(teacher, loop.coefficients, config.temperature))
    frozen = Frozen(student, (1.0,), config.temperature)
    batches = micro_batches(Rollouts.unweighted(groups), len(groups), student.config, loop.cluster.device)
    passes = (Forward(batch, frozen.features(batch)[None], frozen.head, has_negative=False) for batch in batches)
    total = sum(objective(forward)["loss"].item() for forward in passes)
    report: dict[str, Any] = {"prompts": len(rows), "kl_per_token": total / sum(len(batch.tokens) for batch in batches)}
    for name, results in trials.items():
        scored = {reward: [t.rewards[reward] for t in results if t.rewards[reward] is not None] for reward in rewards}
        report[name] = {
            "rewards": {reward: fmean(values) if values else None for reward, values in scored.items()},  # type: ignore[arg-type]
            "mean_length": fmean(len(trial.completion.token_ids) for trial in results),
        }
    return report
