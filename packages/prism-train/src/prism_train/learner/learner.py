"""A policy in training, and one update of it from rollouts."""

import copy
import dataclasses
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prism_infer import Policy, PrismError
from prism_infer.internal import rope_switch
from prism_train.learner.averaging import loss_weights
from prism_train.learner.backbone import Backbone
from prism_train.learner.backends import TorchBackend, ZeroBackend
from prism_train.learner.frozen import Frozen
from prism_train.learner.head import Head
from prism_train.learner.micro_batch import MicroBatch, micro_batches
from prism_train.learner.routing import Forward, Objective, Offsets, RoutedLoss
from prism_train.learner.schedule import rate_factor
from prism_train.learner.slicing import Slicer, activation_gb
from prism_train.ranks.cluster import Cluster
from prism_train.rollout.rollouts import Rollouts
from prism_train.settings.config import TrainConfig


class Diverged(PrismError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"the {what} is not finite at step {step}; the step before it is the last that counts. "
            "Lower learning_rate or prefix_learning_rate, or use dtype: float32"
        )


class Learner:
    """Takes over `policy`'s model. Every rank must make the same calls.

    Args:
        reference: the base model, if the objective has a KL term.
    """

    def __init__(
        self,
        policy: Policy,
        objective: Objective,
        config: TrainConfig,
        cluster: Cluster,
        *,
        reference: Frozen | None = None,
    ) -> None:
        self._start, self._objective, self._reference = policy, objective, reference
        self._config, self._cluster = config, cluster
        self._slicer = Slicer.for_model(policy.model, policy.config, config, cluster)
        if config.distributed == "zero3" and rope_switch(policy.model.config):  # ranks would differ in their passes
            raise PrismError("a LongRoPE model cannot train under zero3; set distributed: zero2")
        size = sum(parameter.numel() for parameter in policy.model.parameters())
        # Activations, and under full training the gradients and Adam's two moments, all of which come later.
        shards = 1 if config.distributed == "ddp" else cluster.size
        self.update_gb = activation_gb(cluster.device) + (0 if config.lora_rank else 12 * size / shards / 1e9)
        self.backbone = Backbone(policy, config, cluster.device)
        head = Head(policy, config.temperature, cluster.dtype)
        module = RoutedLoss(policy.model, head, self.backbone.blender, has_negative=policy.config.has_negative)
        self.backend = (TorchBackend if config.distributed == "ddp" else ZeroBackend)(module, config, cluster)
        self.offsets = Offsets(policy.offsets, config, cluster)
        self._moved = False
        self._marked: list[tuple[TorchBackend | Offsets, dict[str, Any]]] = []

    def policy(self) -> Policy:
        """The current policy, to decode or save. Its model is always the same one, which the next call overwrites."""
        return self._current(model=self.backbone.plain(self.backend.gathered))

    @torch.no_grad()
    def with_old_logprobs(self, rollouts: Rollouts) -> Rollouts:
        """Call this before the step's first update. It costs nothing if that is its only one, and has no dropout."""
        if self._config.updates_per_step == 1 and not self._config.lora_dropout:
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

    def mark(self) -> None:
        """Call this before a step's updates, so that `rewind` can come back here. Only a LoRA is cheap to copy."""
        self._moved = False
        if self._config.updates_per_step > 1 and self._config.lora_rank and isinstance(self.backend, TorchBackend):
            self._marked = [(part, copy.deepcopy(part.state_dict())) for part in (self.backend, self.offsets)]

    def rewind(self) -> bool:
        """Undo what has been learned since `mark`. Returns whether that was possible."""
        for part, state in self._marked if self._moved else []:
            part.load_state_dict(state)
        return bool(self._marked) or not self._moved

    def learning_rate(self, step: int) -> float:
        """The backbone's."""
        return rate_factor(self._config, step) * self._config.backbone_learning_rate

    def save_policy(self, folder: Path, step: int, *, merge: bool) -> None:
        """As an adapter, or with `merge` or no LoRA as a whole model."""
        adapter = None if merge else self.backbone.adapter(self.backend.gathered)
        dtype = str(self._cluster.dtype).removeprefix("torch.")
        config = self._start.config.model_copy(update={"step": step, "dtype": dtype})
        policy = self._current(adapter=adapter) if adapter else self.policy()
        if self._cluster.is_main:
            dataclasses.replace(policy, config=config).save_pretrained(folder)

    def _current(self, **backbone: Any) -> Policy:
        adapters = self.backbone.reward_adapters(self.backend.gathered)
        return dataclasses.replace(
            self._start, offsets=self.offsets.values.detach(), reward_adapters=adapters, **backbone
        )

    def _micro_batches(self, rollouts: Rollouts) -> list[MicroBatch]:
        sizes, checkpointed = self._slicer(rollouts.groups)
        self.backbone.set_checkpointing(checkpointed)
        weights = loss_weights(rollouts, self._config, self._cluster)
        return micro_batches(rollouts, sizes, self._start.config, self._cluster.device, weights)

    def _forward(self, batch: MicroBatch, objective: Objective) -> dict[str, Tensor]:
        return self.backend.module(batch, self._start.config.prefix_scale * self.offsets.values, objective)

    def _apply_gradients(self, step: int) -> float:
        """Returns the norm of the backbone's, before clipping."""
        config, factor = self._config, rate_factor(self._config, step)
        rates = (config.backbone_learning_rate, config.blend_learning_rate)
        for group, rate in zip(self.backend.optimizer.param_groups, rates, strict=False):
            group["lr"] = factor * rate
        own = config.backbone_learning_rate if config.prefix_learning_rate is None else config.prefix_learning_rate
        self.offsets.optimizer.param_groups[0]["lr"] = factor * own
        if not self.offsets.settle_gradient():
            raise Diverged("offsets' gradient", step)
        had_moved, self._moved = self._moved, True
        if not math.isfinite(norm := self.backend.step()):
            self._moved = had_moved or isinstance(self.backend, ZeroBackend)  # which gives the norm only afterwards
            raise Diverged("gradient", step)
        self.offsets.step()
        return norm
