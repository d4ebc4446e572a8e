"""On-policy distillation of a mixture: into a plain model at one weighting, or into a blend policy at all."""

import dataclasses
import hashlib
import json
import shutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from datasets import Dataset

from prism_infer import Policy, PrismError
from prism_infer.internal import (
    CONFIG,
    PREFIXES,
    Group,
    Location,
    Weights,
    blame,
    check_unused,
    first_base,
    locate,
    read_config,
    staged,
    use_base_files,
    weights_fingerprint,
    write_atomically,
    write_config,
)
from prism_rewards import Reward, RewardSpec, load_reward
from prism_train.algorithms.weightings import draw_weights
from prism_train.data.tables import hold_out
from prism_train.jobs.distill_report import Rows, compare
from prism_train.learner.frozen import Frozen
from prism_train.learner.learner import Learner
from prism_train.learner.objectives import Imitate
from prism_train.rollout.rollouts import Rollouts
from prism_train.run.folder import EVAL_PROMPTS, RunFolder
from prism_train.run.loop import Loop
from prism_train.run.metrics import completion_metrics
from prism_train.run.saved import SavedRun
from prism_train.settings.config import TrainConfig
from prism_train.settings.distillation import BLEND_DEFAULTS, DISTILL_DEFAULTS, DISTILL_LORA_LEARNING_RATE

REPORT, REPORT_PROMPTS = "distill_report.json", 128


class Distiller(Loop):
    """The student starts as the teacher's backbone, so it has only the offsets' effect to learn.

    Args:
        steering: the teacher's weights, gamma and strength. A student that is a blend draws the weights instead.
    """

    kind = "distill"

    def __init__(
        self,
        teacher: Path,
        steering: Mapping[str, Any],
        dataset: Dataset,
        config: TrainConfig,
        base_model: Location | None = None,
    ) -> None:
        self.teacher_config, self.steering, self._base_model = read_config(teacher), steering, base_model
        self.blended = tuple(self.teacher_config.rewards) if config.method == "blend" else ()
        config = dataclasses.replace(
            config, tools_column=self.teacher_config.tools_column, base_model=str(base_model) if base_model else None
        )
        # A blend's teacher is known by its coefficients at each end, since they are linear in the weights.
        ends = [self._teacher_at(self.teacher_config.all_on(name)) for name in self.blended]
        coefficients = ends or self._teacher_at(steering["weights"])
        super().__init__(teacher, dataset, config, inserted=len(self.teacher_config.inserted_ids))
        offsets = hashlib.sha256((teacher / PREFIXES).read_bytes()).hexdigest()[:16]
        others = {"coefficients": coefficients, "teacher's offsets": offsets}
        self.identity = dataclasses.replace(self.identity, others=others)

    @cached_property
    def first_model(self) -> tuple[str, str | None]:
        """The teacher's first base model, where it is now."""
        return first_base(Path(self.model), self.teacher_config, self._base_model)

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

    def objective(self) -> Imitate:
        return Imitate(Frozen(self.teacher, self._teacher_for, self.config.temperature))

    def start(self) -> Learner:
        loaded, teacher = self.teacher, self.teacher_config
        self.teacher = dataclasses.replace(loaded, model=self.frozen_copy(loaded.model))
        student, (base, revision) = self.untrained(loaded), self.first_model
        kept = ("default_weights", "always_on") if self.blended else ()
        own = {"base_model": base, "base_revision": revision, "base_fingerprint": None, "blended": self.blended}
        student.config = student.config.model_copy(update={name: getattr(teacher, name) for name in kept} | own)
        return Learner(student, self.objective(), self.config, self.cluster)

    def collect(self, learner: Learner, step: int) -> Rollouts:
        numbers = self.prompts.for_step(step, self.config.prompts_per_step, self.config.seed)
        weights = draw_weights(self.config, self.teacher_config.default_shares, step) if self.blended else None
        with self.timed("sample"):
            samples = self.sampler.groups(learner.policy(), self.prompts, numbers, step, weights)
        self.metrics |= completion_metrics(samples.completions)
        return samples.rollouts(self.cluster)

    def _teacher_at(self, weights: Weights) -> tuple[float, ...]:
        return self.teacher_config.coefficients(**{**self.steering, "weights": weights})

    def _teacher_for(self, group: Group) -> tuple[float, ...]:
        """The teacher's coefficients at the weights at which the student sampled `group`."""
        if not self.blended:
            return self._teacher_at(self.steering["weights"])
        pairs = zip(self.teacher_config.default_shares.items(), group.scales, strict=True)
        return self._teacher_at({name: max(0.0, share + scale) for (name, share), scale in pairs})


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
    """Write a student to `out`, and return a report of it beside its teacher on held-out prompts.

    With `weights` it is a plain model. Without them it is a blend policy, if the teacher has rewards to trade off.
    Prompts, rewards, temperature and lengths default to those of the policy's run. `settings` are `TrainConfig`'s.
    The distillation's own run folder is `out` with "-run" added, and it resumes like any other.
    """
    out, run, teacher = Path(out).expanduser().resolve(), SavedRun(policy), locate(policy)
    if (teacher_config := read_config(teacher)).blended:
        raise PrismError(f"{policy} is a blend policy, which needs no distilling: use prism-infer export")
    own = _run_folder(out)
    if dataset is None:
        dataset = run.prompts()
        eval_dataset = run.prompts(EVAL_PROMPTS) if eval_dataset is None else eval_dataset
    if dataset is None or len(dataset) < 2:
        raise PrismError(f"distilling {policy} needs two or more prompts; give a dataset")
    if eval_dataset is None:
        dataset, eval_dataset = hold_out(dataset, min(REPORT_PROMPTS, max(1, len(dataset) // 10)))
    if settings.get("num_train_epochs"):
        settings.setdefault("max_steps", None)
    to_blend = weights is None and len(teacher_config.rewards) > 1
    defaults = DISTILL_DEFAULTS | (BLEND_DEFAULTS if to_blend else {})
    settings = defaults | run.settings("temperature", "max_completion_length", "max_prompt_length") | settings
    if settings.get("lora_rank") != 0:
        settings.setdefault("learning_rate", DISTILL_LORA_LEARNING_RATE)
    steering = {"weights": weights, "gamma": gamma, "strength": strength}
    loop = Distiller(teacher, steering, dataset, TrainConfig(output_dir=str(own), **settings), base_model)
    held_out = loop.encode(eval_dataset)
    rows = {number: held_out.row(number) for number in held_out.numbers[:REPORT_PROMPTS]}
    specs = run.rewards(trusted=loop.config.trust_remote_code) if rewards is None else rewards
    scorers = {name: load_reward(spec) for name, spec in specs.items()}
    student = loop.train()

    def finish() -> dict[str, Any]:
        report = _report(loop, loop.load(student), rows, scorers) | {"started": loop.started.isoformat()}
        with blame(f"cannot write the model to {out}"), staged(out) as staging:
            _ship(loop, student, staging, out)
            write_atomically(out / REPORT, json.dumps(report, indent=2) + "\n")  # first, since it marks `out` as ours
        return report

    return loop.cluster.on_main(finish)


def _run_folder(out: Path) -> Path:
    """Where the checkpoints go. `out` must be unused, or hold what that very run wrote."""
    inside, beside = RunFolder(out / "run"), RunFolder(out.with_name(f"{out.name}-run"))
    if inside.started and inside.record()["identity"]["kind"] == Distiller.kind:  # where earlier releases kept it
        return inside.path
    with blame(f"{out / REPORT} is damaged"):
        written_by = json.loads((out / REPORT).read_bytes()).get("started") if (out / REPORT).exists() else None
    if not (written_by and beside.started and written_by == beside.record().get("started")):
        check_unused(out)
    return beside.path


def _ship(loop: Distiller, student: Path, out: Path, replaced: Path) -> None:
    """Copy the student's model without its training state, and with a policy's own files only if it is a blend."""
    config = read_config(student)
    for name in config.files:
        if config.blended or name != PREFIXES:
            (out / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(student / name, out / name)
    use_base_files(out, loop.first_model, trust_remote_code=loop.config.trust_remote_code)
    if config.blended:
        files = sorted(path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file())
        tuned = read_config(replaced, whole=False) if (replaced / CONFIG).exists() else config
        kept = {"presets": tuned.presets, "strength": tuned.strength}
        write_config(out, config.model_copy(update={"files": tuple(files), **kept}))


def _report(loop: Distiller, student: Policy, rows: Rows, rewards: Mapping[str, Reward]) -> dict[str, Any]:
    """At the distilled weights. For a blend, at the default ones and then at each reward's own end."""
    options = (loop.teacher, student, loop.objective(), loop.config, rows, rewards)
    report = compare(*options, loop.steering)
    ends = {name: compare(*options, {**loop.steering, "weights": student.config.all_on(name)}) for name in loop.blended}
    return report | ({"all_weight_on": ends} if ends else {})
