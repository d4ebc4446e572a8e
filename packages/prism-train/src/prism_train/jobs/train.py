"""Reinforcement learning: prompts → sample → score → advantages → update."""

import copy
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset
from torch import nn
from transformers import PreTrainedTokenizerBase, TrainerCallback

from prism_infer import Policy, PolicyConfig, PrismError
from prism_infer.internal import Location, read_config
from prism_rewards import Reward, RewardSpec, load_reward
from prism_rewards.internal import reference_to
from prism_train.algorithms.algorithm import Algorithm, BranchedAlgorithm
from prism_train.algorithms.loading import (
    checked_advantages,
    checked_coefficients,
    copy_state,
    load_algorithm,
    name_of,
    parameters_of,
)
from prism_train.jobs.inheritance import check_heir, inherit, prefix_length
from prism_train.jobs.warm_start import WarmStart, warm_start_config
from prism_train.learner.frozen import Frozen
from prism_train.learner.learner import Learner
from prism_train.learner.objectives import Reinforce
from prism_train.rollout.rollouts import Rollouts
from prism_train.rollout.sampling import Samples
from prism_train.rollout.scoring import Scored, score_samples, trainer_state
from prism_train.run.definitions import definition_of, reward_definition
from prism_train.run.earlier import FORMULAS, with_recorded_defaults
from prism_train.run.folder import EVAL_PROMPTS, PROMPTS
from prism_train.run.hub import make_repository, push
from prism_train.run.loop import Loop
from prism_train.run.metrics import Metrics, completion_rows, default_weight_metrics, scored_metrics, steering_metrics
from prism_train.run.notices import DriftWatch, SignalWatch
from prism_train.run.saved import save_prompts
from prism_train.run.secrets import without_secrets
from prism_train.run.starting_point import StartingPoint
from prism_train.run.trust import remember
from prism_train.settings.config import TrainConfig

logger = logging.getLogger("prism")


class Trainer(Loop):
    """Trains PRISM, a blend, a baseline or your own algorithm.

    Args:
        model: a hub id or a folder of a model, a PEFT adapter, a run or a policy; or a loaded model, which is copied.
        rewards: by name, TRL reward functions or anything else that `prism_rewards.load_reward` takes.
        dataset: has a `prompt` column of strings or messages; rewards receive its other columns.
        eval_dataset: held-out rows, scored every `eval_steps` at the default weights and at each reward's own end.
        monitors: like rewards, but only logged, such as a refusal rate.
        algorithm: in place of the one that `config.method` names.
        processing_class: the tokenizer of a loaded model.
        callbacks: transformers' `TrainerCallback`s, besides those that the config names.
    """

    kind = "train"

    def __init__(
        self,
        model: Location | nn.Module,
        rewards: Mapping[str, RewardSpec],
        dataset: Dataset,
        config: TrainConfig,
        eval_dataset: Dataset | None = None,
        monitors: Mapping[str, RewardSpec] | None = None,
        *,
        algorithm: Algorithm | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        callbacks: Sequence[TrainerCallback] = (),
    ) -> None:
        if not isinstance(rewards, Mapping) or not rewards:
            raise PrismError("rewards must map names to rewards, such as {'correct': my_function}")
        if config.num_generations < 2:
            raise PrismError("num_generations must be 2 or more, since advantages compare a prompt's completions")
        if algorithm is not None:
            if config.method != "prism" or config.update:
                raise PrismError("give either `algorithm`, or `method` and `update` in the config")
            config = dataclasses.replace(config, method=name_of(algorithm))
        config = with_recorded_defaults(config)
        self.algorithm = load_algorithm(config) if algorithm is None else algorithm
        self._inserts = config.insert_prefix and isinstance(self.algorithm, BranchedAlgorithm)
        if isinstance(model, nn.Module) != (processing_class is not None):
            raise PrismError("give a loaded model together with its tokenizer as processing_class, or neither")
        start: Any = (model, processing_class) if isinstance(model, nn.Module) else model
        origin = StartingPoint.of(start, config.model_revision, config.base_model)
        self._prefix_length = prefix_length(origin.policy, config)
        super().__init__(origin, dataset, config, inserted=(self._prefix_length or 1) if self._inserts else 0)
        config = self.config
        for callback in (*config.callbacks, *callbacks):
            self.callbacks.add(callback)
        self.eval_prompts = None if eval_dataset is None else self.encode(eval_dataset)
        if self.eval_prompts and self.cluster.is_main and (seen := self.prompts.shared_with(self.eval_prompts)):
            logger.warning("%d of the %d held-out prompts are trained on too.", seen, len(self.eval_prompts.numbers))
        self.rewards = {name: load_reward(spec) for name, spec in rewards.items()}
        self.monitors = {name: load_reward(spec) for name, spec in (monitors or {}).items()}
        if both := self.monitors.keys() & self.rewards.keys():
            raise PrismError(f"{min(both)!r} names both a reward and a monitor; rename one")
        self.reward_references = {name: without_secrets(reference_to(spec)) for name, spec in rewards.items()}
        remember(self.reward_references.values())
        parameters = {
            f"the algorithm's {name}": value for name, value in without_secrets(parameters_of(self.algorithm)).items()
        }
        others = (FORMULAS if config.rule == "branch" else parameters) | self.cluster.on_main(origin.base_identity)
        definitions = {f"reward {name!r}": reward_definition(reward) for name, reward in self.rewards.items()}
        if ":" in config.method:
            definitions["the algorithm"] = definition_of(type(self.algorithm))
        self.identity = dataclasses.replace(
            self.identity, rewards=list(rewards), definitions=definitions, others=others
        )
        self.algorithm.setup(config, self.rewards)
        if origin.policy and not self.folder.started:
            check_heir(origin.policy, self.algorithm, config)
        self._first_state = copy_state(self.algorithm)
        self._watches: list[SignalWatch | DriftWatch] = []
        self._warm_start = None
        if config.warm_start_steps:
            self._warm_start = WarmStart(origin, dataset, warm_start_config(config, self.folder.path / "warm_start"))
        # Or the policy would depend on a folder that may change, or that the hub's users do not have.
        self.merge = bool(config.warm_start_steps) or not origin.lasts or (config.push_to_hub and not origin.revision)

    def train(self) -> Path:
        repository = self.cluster.on_main(lambda: make_repository(self.config)) if self.config.push_to_hub else None
        policy = super().train()
        if repository:
            self.cluster.on_main(lambda: push(policy, repository))
        return policy

    def start(self) -> Learner:
        config, cluster = self.config, self.cluster
        cluster.on_main(self._save_prompts)
        self.load_state_dict(copy.deepcopy(self._first_state))  # `train` may have run before
        if cluster.is_main:
            names = list(self.rewards)
            self._watches = [SignalWatch(names, self.steps), DriftWatch(names, config.rule, self.folder.metrics())]
        policy, reference = self._untrained_policy(), None
        if config.beta:
            base = dataclasses.replace(policy, model=self.frozen_copy(policy.model))
            usual = policy.config.coefficients() if policy.offsets.any() else (1.0,)  # untrained branches are alike
            reference = Frozen(base, lambda _: usual, config.temperature)
        return Learner(policy, Reinforce(config, policy.config.branches), config, cluster, reference=reference)

    def collect(self, learner: Learner, step: int) -> Rollouts:
        config, algorithm = self.config, self.algorithm
        numbers = self.prompts.for_step(step, config.prompts_per_step, config.seed)
        weights = algorithm.weights(step)
        coefficients = checked_coefficients(algorithm, weights)
        with self.timed("sample"):
            policy = learner.policy()
            samples = self.sampler.groups(policy, self.prompts, numbers, step, coefficients)
        with self.timed("score"):
            scored = self._score(samples, self.rewards | self.monitors, step)
        rewards = scored.values(list(self.rewards))
        advantages = self.cluster.together(lambda: checked_advantages(algorithm, rewards, weights))[self.cluster.rank]
        if step == 1:
            copy_state(algorithm)  # one that cannot be saved must not wait for the first checkpoint to say so
        self._report(scored, policy.config, step)
        return samples.rollouts(self.cluster, advantages)

    def prepare(self, learner: Learner, rollouts: Rollouts) -> Rollouts:
        return learner.with_reference_logprobs(learner.with_old_logprobs(rollouts))

    def evaluate(self, learner: Learner, step: int) -> Metrics:
        if self.eval_prompts is None:
            return {}
        with self.timed("eval"):
            policy = learner.policy()
            usual, names = self.sampler.once_each(policy, self.eval_prompts), policy.config.rewards
            ends = {
                name: self.sampler.once_each(policy, self.eval_prompts, policy.config.all_on(name))
                for name in (names if len(names) > 1 else [])
            }
            at_default = self._score(usual, self.rewards | self.monitors, step)
            statistics = scored_metrics(at_default, list(self.rewards), list(self.monitors))
            for name, samples in ends.items():
                statistics |= steering_metrics(name, self._score(samples, {name: self.rewards[name]}, step), at_default)
        return {f"eval/{name}": value for name, value in statistics.items()}

    def state_dict(self) -> Mapping[str, Any]:
        return self.algorithm.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.algorithm.load_state_dict(state)

    def _save_prompts(self) -> None:
        save_prompts(self.folder.path / PROMPTS, self.prompts)
        if self.eval_prompts:
            save_prompts(self.folder.path / EVAL_PROMPTS, self.eval_prompts)
        elif not self.folder.started:  # of a run that failed before its first step
            (self.folder.path / EVAL_PROMPTS).unlink(missing_ok=True)

    def _untrained_policy(self) -> Policy:
        config, algorithm = self.config, self.algorithm
        start = self.load_start(
            StartingPoint.of(self._warm_start.train(), None, None) if self._warm_start else self.origin
        )
        if (
            self.origin.policy
            and not self._warm_start
            and read_config(Path(self.model)).step != self.origin.policy.step
        ):
            raise PrismError(f"{self.model} has trained further meanwhile; start from one of its checkpoints")
        rewards = list(self.rewards) if isinstance(algorithm, BranchedAlgorithm) else None
        policy = self.untrained(start, rewards, prefix_length=self._prefix_length, insert_prefix=self._inserts)
        changes = algorithm.policy_fields() | {"gamma": config.gamma}
        if config.prefix_learning_rate is None:
            changes["prefix_scale"] = 1.0  # so that the offsets are plain embedding weights, as in Equation 16
        policy.config = policy.config.model_copy(update=changes)
        policy.offsets = policy.offsets[: len(algorithm.branches)]
        inherit(policy, start)
        return policy

    def _score(self, samples: Samples, scorers: Mapping[str, Reward], step: int) -> Scored:
        config = self.config
        epoch = (step - 1) * config.prompts_per_step / len(self.prompts.numbers)
        name = f"{self.model_config.model_type}-{config.run_name or self.folder.path.resolve().name}"
        state = trainer_state(name, step - 1, self.steps, epoch)
        return score_samples(samples, scorers, self.cluster, timeout_s=config.reward_timeout_s, trainer_state=state)

    def _report(self, scored: Scored, policy: PolicyConfig, step: int) -> None:
        self.metrics |= scored_metrics(scored, list(self.rewards), list(self.monitors))
        self.metrics |= default_weight_metrics(scored, list(self.rewards), policy.coefficients())
        self.metrics |= self.algorithm.metrics()

        def write() -> None:
            for watch in self._watches:
                watch.observe(self.metrics)
            rows = completion_rows(scored, policy.mixed, step, self.config.num_completions_to_log)
            self.folder.append("completions.jsonl", rows)

        self.cluster.on_main(write)
