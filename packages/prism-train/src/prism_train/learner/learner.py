"""A policy in training, and one update of it from rollouts."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from prism_infer import Policy, PrismError
from prism_train.learner.backbone import Backbone
from prism_train.learner.backends import TorchBackend, ZeroBackend
from prism_train.learner.frozen import Frozen
from prism_train.learner.head import Head
from prism_train.learner.micro_batch import MicroBatch, micro_batches
from prism_train.learner.routing import Forward, Objective, Offsets, RoutedLoss
from prism_train.learner.schedule import rate_factor
from prism_train.ranks.cluster import Cluster
from prism_train.rollout.rollouts import Rollouts
from prism_train.settings.config import TrainConfig


class Diverged(PrismError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"the {what} is not finite at step {step}; nothing of this step was saved. "
            "Lower learning_rate or prefix_learning_rate, or use dtype: float32"
        )


class Learner:
    """Takes over `policy`'s model. Every rank must make the same calls.

    Args:
        reference: the base model, if the objective has a KL term.
        slice_prompts: prompts in one forward pass, unless `gradient_accumulation_steps` is given.
    """

    def __init__(
        self,
        policy: Policy,
        objective: Objective,
        config: TrainConfig,
        cluster: Cluster,
        *,
        reference: Frozen | None = None,
        slice_prompts: int = 1,
    ) -> None:
        self._start, self._objective, self._reference = policy, objective, reference
        self._config, self._cluster = config, cluster
        prompts = config.prompts_per_update // cluster.size
        self._slices = config.gradient_accumulation_steps or math.ceil(prompts / slice_prompts)
        self.backbone = Backbone(policy.model, config, cluster.device)
        head = Head(policy.model, config.temperature, cluster.dtype)
        module = RoutedLoss(policy.model, head, has_negative=policy.config.has_negative)
        self.backend = (
            TorchBackend(module, config, cluster)
            if config.distributed == "ddp"
            else ZeroBackend(module, config, cluster, self._slices)
        )
        self.offsets = Offsets(policy.offsets, config, cluster)

    @contextmanager
    def policy(self) -> Iterator[Policy]:
        """The current policy, to decode or save."""
        with self.backbone.plain(self.backend.gathered) as model:
            yield dataclasses.replace(self._start, model=model, offsets=self.offsets.values.detach())

    @torch.no_grad()
    def with_old_logprobs(self, rollouts: Rollouts) -> Rollouts:
        """Call this before the step's first update. It costs nothing if that is its only one, and has no dropout."""
        config = self._config
        if (
            config.num_iterations == 1
            and config.prompts_per_update == config.prompts_per_step
            and not config.lora_dropout
        ):
            return rollouts

        def read(forward: Forward) -> dict[str, Tensor]:
            return {"logprobs": forward.mixture_logprobs()}

        parts = [self._forward(batch, read)["logprobs"] for batch in self._micro_batches(rollouts)]
        return dataclasses.replace(rollouts, old_logprobs=torch.cat(parts))

    def with_reference_logprobs(self, rollouts: Rollouts) -> Rollouts:
        if self._reference is None:
            return rollouts
        parts = [self._reference.logprobs(batch) for batch in self._micro_batches(rollouts)]
        return dataclasses.replace(rollouts, reference_logprobs=torch.cat(parts))

    def update(self, rollouts: Rollouts, step: int) -> dict[str, float]:
        """One optimizer step, at the rates of `step`. Returns the objective's means per token over all ranks."""
        cluster, batches = self._cluster, self._micro_batches(rollouts)
        tokens = sum(cluster.gather(sum(len(batch.tokens) for batch in batches)))
        totals: list[Tensor] = []
        for batch in batches:
            last = batch is batches[-1]
            with self.backend.accumulating(last), self.backbone.with_dropout():
                sums = self._forward(batch, self._objective)
                totals.append(cluster.sum(torch.stack(list(sums.values())).detach()))
                if not totals[-1][list(sums).index("loss")].isfinite():
                    raise Diverged("loss", step)
                self.backend.backward(sums["loss"] * (self.backend.loss_scale / tokens), last)
        means = (torch.stack(totals).sum(0) / tokens).tolist()
        return dict(zip(sums, means, strict=True), grad_norm=self._apply_gradients(step))

    def learning_rate(self, step: int) -> float:
        """The backbone's."""
        return rate_factor(self._config, step) * self._config.backbone_learning_rate

    def save_policy(self, folder: Path, *, merge: bool) -> None:
        """As an adapter, or with `merge` or no LoRA as a whole model."""
        adapter = None if merge else self.backbone.adapter(self.backend.gathered)
        if adapter is None:
            with self.policy() as policy:
                if self._cluster.is_main:
                    policy.save_pretrained(folder)
        elif self._cluster.is_main:
            dataclasses.replace(self._start, offsets=self.offsets.values, adapter=adapter).save_pretrained(folder)

    def _micro_batches(self, rollouts: Rollouts) -> list[MicroBatch]:
        return micro_batches(rollouts, self._slices, self._start.config, self._cluster.device)

    def _forward(self, batch: MicroBatch, objective: Objective) -> dict[str, Tensor]:
        return self.backend.module(batch, self._start.config.prefix_scale * self.offsets.values, objective)

    def _apply_gradients(self, step: int) -> float:
        """Returns the norm of the backbone's, before clipping."""
        for group in self.backend.optimizer.param_groups:
            group["lr"] = self.learning_rate(step)
        config = self._config
        own = config.backbone_learning_rate if config.prefix_learning_rate is None else config.prefix_learning_rate
        self.offsets.optimizer.param_groups[0]["lr"] = rate_factor(config, step) * own
        if not self.offsets.settle_gradient():
            raise Diverged("offsets' gradient", step)
        if not math.isfinite(norm := self.backend.step()):
            raise Diverged("gradient", step)
        self.offsets.step()
        return norm
