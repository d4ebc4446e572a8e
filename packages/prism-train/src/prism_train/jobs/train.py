"""Reinforcement learning: prompts → sample → score → advantages → update."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from types import SimpleNamespace

import torch
from datasets import Dataset
from torch import Tensor

from prism_infer import Completion, Policy, PrismError
from prism_infer.model.loading import Location
from prism_rewards import RewardSpec, Scores, load_reward, score
from prism_rewards.references import reference_to
from prism_train.algorithms.algorithm import Method
from prism_train.data.prompts import Prompts
from prism_train.jobs.warm_start import WarmStart, warm_start_config
from prism_train.learner.learner import Learner
from prism_train.learner.objectives import Frozen, Objective, Reinforce
from prism_train.rollout.rollouts import Rollouts
from prism_train.rollout.sampling import as_groups, sample
from prism_train.run.loop import Loop
from prism_train.run.metrics import Metrics, SignalWatch, completion_metrics, reward_metrics
from prism_train.run.saved import EVAL_PROMPTS, PROMPTS, save_prompts
from prism_train.settings.config import TrainConfig


class Trainer(Loop):
    """Trains PRISM or a baseline.

    Args:
        model: a hub id or a folder.
        rewards: by name, TRL reward functions or anything else that `prism_rewards.load_reward` takes.
        dataset: has a `prompt` column of strings or messages; rewards receive its other columns.
        eval_dataset: held-out rows, scored at the default weights every `eval_steps`.
        monitors: like rewards, but only logged, such as a refusal rate.
    """

    kind = "train"

    def __init__(
        self,
        model: Location,
        rewards: Mapping[str, RewardSpec],
        dataset: Dataset,
        config: TrainConfig,
        eval_dataset: Dataset | None = None,
        monitors: Mapping[str, RewardSpec] | None = None,
    ) -> None:
        if not isinstance(rewards, Mapping) or not rewards:
            raise PrismError("rewards must map names to rewards, such as {'correct': my_function}")
        super().__init__(model, dataset, config)
        self.eval_prompts = None if eval_dataset is None else self.encode(eval_dataset)
        self.rewards = {name: load_reward(spec) for name, spec in rewards.items()}
        self.monitors = {name: load_reward(spec) for name, spec in (monitors or {}).items()}
        if both := self.monitors.keys() & self.rewards.keys():
            raise PrismError(f"{min(both)!r} names both a reward and a monitor; rename one")
        self.reward_references = {name: reference_to(spec) for name, spec in rewards.items()}
        self.method = Method(config, self.rewards)
        self.identity["reward names"] = list(rewards)
        self._watch = SignalWatch(list(rewards), config.max_steps)
        self._warm_start = None
        if config.warm_start_steps:
            self._warm_start = WarmStart(model, dataset, warm_start_config(config, self.folder.path / "warm_start"))
        self.merge = bool(config.warm_start_steps)  # or the policy would depend on a folder beside it

    def start(self) -> tuple[Policy, Objective]:
        config, cluster = self.config, self.cluster
        for name, prompts in ((PROMPTS, self.prompts), (EVAL_PROMPTS, self.eval_prompts)):
            if prompts and cluster.is_main:
                save_prompts(self.folder.path / name, prompts)
        policy = Policy.from_base(
            self._warm_start.train() if self._warm_start else self.model,
            list(self.rewards) if config.method == "prism" else None,
            dtype=cluster.dtype,
            device=cluster.device,
            prefix_length=config.prefix_length,
            **self.hub_options,
        )
        branches = self.method.branches
        changes = {"branches": branches, "default_weights": self.method.default_weights, "gamma": config.gamma}
        policy.config = policy.config.model_copy(update=changes)
        policy.offsets = policy.offsets[: len(branches)]
        reference = None
        if config.beta:
            base = self.frozen_copy(policy.model)
            reference = Frozen(dataclasses.replace(policy, model=base, offsets=policy.offsets[:1]), config.temperature)
        return policy, Reinforce(config, policy.config, reference)

    def collect(self, learner: Learner, step: int) -> Rollouts:
        config, cluster = self.config, self.cluster
        numbers = self.prompts.for_step(step, config.prompts_per_step, config.seed)
        coefficients = self.method.coefficients(step)
        with self.timed("sample"):
            groups = sample(self, learner, self.prompts, numbers, coefficients, config.num_generations, purpose=step)
        with self.timed("score"):
            rewards, scores = self._score(self.prompts, numbers, groups, step)
        advantages = self.method.advantages(rewards, coefficients, learner.memory).float()

        self.metrics |= self._statistics(groups, rewards, scores)
        if cluster.is_main:
            self._watch.observe(self.metrics)
            self._log_completions(step, numbers, coefficients, groups, scores[0])
        mine = list(cluster.share(range(len(numbers))))
        return Rollouts(as_groups(self.prompts, numbers, groups, mine), coefficients[mine], advantages[mine])

    def evaluate(self, learner: Learner, step: int) -> Metrics:
        if self.eval_prompts is None:
            return {}
        numbers = self.eval_prompts.numbers
        with self.timed("eval"):
            groups = sample(self, learner, self.eval_prompts, numbers, None, 1, purpose="eval")
            statistics = self._statistics(groups, *self._score(self.eval_prompts, numbers, groups, step))
        return {f"eval/{name}": value for name, value in statistics.items()}

    def _score(
        self, prompts: Prompts, numbers: Sequence[int], groups: list[list[Completion]], step: int
    ) -> tuple[Tensor, list[Scores]]:
        """Each rank scores its share. Returns all rewards [B,G,N], with NaN for missing, and each rank's scores."""
        config = self.config
        mine = self.cluster.share(range(len(numbers)))
        members = [(numbers[b], completion) for b in mine for completion in groups[b]]
        epoch = (step - 1) * config.prompts_per_step / len(self.prompts.numbers)

        def score_mine() -> Scores:
            rows = {numbers[b]: prompts.row(numbers[b]) for b in mine}
            with self.interrupts.immediate():
                return score(
                    self.rewards | self.monitors,
                    [rows[number] for number, _ in members],
                    [completion.text for _, completion in members],
                    [completion.token_ids for _, completion in members],
                    row_numbers=[number for number, _ in members],
                    timeout_s=config.reward_timeout_s,
                    trainer_state=SimpleNamespace(global_step=step - 1, max_steps=config.max_steps, epoch=epoch),
                )

        scores = self.cluster.together(score_mine if members else Scores)
        values = [
            [math.nan if value is None else value for part in scores for value in part.values.get(name, [])]
            for name in self.rewards
        ]
        return torch.tensor(values, dtype=torch.float64).T.unflatten(0, (len(numbers), -1)), scores

    def _statistics(self, groups: list[list[Completion]], rewards: Tensor, scores: list[Scores]) -> Metrics:
        logged = {
            f"logged/{name}": fmean(value for part in scores for value in part.metrics.get(name, []))
            for name in sorted({name for part in scores for name in part.metrics})
        }
        for name in self.monitors:
            values = [value for part in scores for value in part.values.get(name, []) if value is not None]
            logged[f"monitors/{name}"] = fmean(values or [math.nan])
        return {
            **reward_metrics(list(self.rewards), rewards),
            **completion_metrics([completion for group in groups for completion in group]),
            **{name: value if math.isfinite(value) else None for name, value in logged.items()},
        }

    def _log_completions(
        self, step: int, numbers: Sequence[int], coefficients: Tensor, groups: list[list[Completion]], scores: Scores
    ) -> None:
        names, rows = [branch.name for branch in self.method.branches], []
        scored = len(self.cluster.share(numbers)) * self.config.num_generations
        for index in range(min(scored, self.config.num_completions_to_log)):
            b, g = divmod(index, self.config.num_generations)
            rows.append(
                {
                    "step": step,
                    "row": numbers[b],
                    "prompt": self.prompts.row(numbers[b])["prompt"],
                    "coefficients": dict(zip(names, coefficients[b].tolist(), strict=True)),
                    "completion": groups[b][g].text,
                    "finish_reason": groups[b][g].finish_reason,
                    "rewards": scores.of(index),
                    "extra": {name: values[index] for name, values in scores.extras.items() if index < len(values)},
                }
            )
        self.folder.append("completions.jsonl", rows)
