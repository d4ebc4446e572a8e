"""A policy in training: one update from rollouts, and the state that a checkpoint holds."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from prism_infer import Policy, PrismError
from prism_train.learner.backbone import Backbone
from prism_train.learner.backends import TorchBackend, ZeroBackend, make_optimizer
from prism_train.learner.head import Head
from prism_train.learner.objectives import Objective
from prism_train.learner.routing import AsymmetricLoss
from prism_train.ranks.cluster import Cluster
from prism_train.rollout.rollouts import MicroBatch, Rollouts
from prism_train.settings.config import TrainConfig


class Diverged(PrismError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"the {what} is not finite at step {step}; nothing of this step was saved. "
            "Lower learning_rate or prefix_learning_rate, or use dtype: float32"
        )


class Learner:
    """Takes over `policy`'s model.

    The offsets stay outside the wrapped module, in float32 and with their own optimizer and clipping. Inside it,
    DeepSpeed would round them to bfloat16, and a large negative gradient would shrink the backbone's clipped step.
    """

    def __init__(
        self, policy: Policy, objective: Objective, config: TrainConfig, cluster: Cluster, slice_prompts: int = 1
    ) -> None:
        self._start, self._config, self._cluster = policy, config, cluster
        prompts = config.prompts_per_step // cluster.size
        self.micro_batches = config.gradient_accumulation_steps or math.ceil(prompts / slice_prompts)
        self.backbone = Backbone(policy.model, config, cluster.device)
        head = Head(policy.model, config.temperature, cluster.dtype)
        module = AsymmetricLoss(policy.model, head, objective, has_negative=policy.config.has_negative)
        self.backend = (
            TorchBackend(module, config, cluster)
            if config.distributed == "ddp"
            else ZeroBackend(module, config, cluster, self.micro_batches)
        )
        conditioned = len(policy.offsets) > 1  # a lone branch is an ordinary model, and its offsets stay zero
        self.offsets = nn.Parameter(policy.offsets.to(cluster.device, copy=True), requires_grad=conditioned)
        self.memory: dict[str, Tensor] = {}  # whatever else the method carries between steps
        self._offset_optimizer = make_optimizer([self.offsets], config, weight_decay=0.0)

    @contextmanager
    def policy(self) -> Iterator[Policy]:
        """The current policy, to decode or save. Every rank must enter."""
        with self.backbone.plain(self.backend.gathered) as model:
            yield dataclasses.replace(self._start, model=model, offsets=self.offsets.detach())

    def update(self, rollouts: Rollouts, step: int) -> dict[str, float]:
        """`num_iterations` optimizer steps. Returns the objective's means per token over all ranks."""
        config, cluster = self._config, self._cluster
        batches = rollouts.split(self.micro_batches, self.offsets.shape[1], cluster.device)
        tokens = sum(cluster.gather(sum(len(batch.tokens) for batch in batches)))
        rate = config.rate_factor(step)
        for group in self.backend.optimizer.param_groups:
            group["lr"] = rate * config.backbone_learning_rate
        self._offset_optimizer.param_groups[0]["lr"] = rate * config.prefix_learning_rate
        metrics: dict[str, float] = defaultdict(float)
        for _ in range(config.num_iterations):
            for name, value in self._optimize(batches, tokens, step).items():
                metrics[name] += value / config.num_iterations
        return {**metrics, "learning_rate": rate * config.backbone_learning_rate}

    def _optimize(self, batches: list[MicroBatch], tokens: int, step: int) -> dict[str, float]:
        totals: list[Tensor] = []
        for batch in batches:
            last = batch is batches[-1]
            with self.backend.accumulating(last):
                surrogate, sums = self.backend.module(batch, self._start.config.prefix_scale * self.offsets)
                totals.append(self._cluster.sum(torch.stack([surrogate.detach(), *sums.values()])))
                if not totals[-1][0].isfinite():
                    raise Diverged("loss", step)
                self.backend.backward(surrogate * (self.backend.loss_scale / tokens), last)
        if self.offsets.grad is not None:
            gradient = self._cluster.sum(self.offsets.grad) / self._cluster.size
            if not gradient.isfinite().all():
                raise Diverged("offsets' gradient", step)
            self.offsets.grad = gradient.renorm(2, 0, self._config.max_grad_norm or math.inf)
        if not math.isfinite(norm := self.backend.step()):
            raise Diverged("gradient", step)
        self._offset_optimizer.step()
        self._offset_optimizer.zero_grad()
        return dict(zip(sums, (torch.stack(totals).sum(0)[1:] / tokens).tolist(), strict=True), grad_norm=norm)

    def save(self, folder: Path, *, merge: bool) -> None:
        """Write the state to resume from, and the policy: an adapter, or with `merge` or no LoRA a whole model."""
        adapter = None if merge else self.backbone.adapter(self.backend.gathered)
        if adapter is None:
            with self.policy() as policy:
                if self._cluster.is_main:
                    policy.save_pretrained(folder / "policy")
        elif self._cluster.is_main:
            dataclasses.replace(self._start, offsets=self.offsets, adapter=adapter).save_pretrained(folder / "policy")
        self.backend.save(folder)
        if self._cluster.is_main:
            state = {"offsets": self.offsets.detach(), "optimizer": self._offset_optimizer.state_dict()}
            torch.save(state | {"memory": self.memory}, folder / "offsets.pt")

    def load(self, folder: Path) -> None:
        self.backend.load(folder)
        state = torch.load(folder / "offsets.pt", map_location="cpu", weights_only=True)
        self.memory = state["memory"]
        self.offsets.data.copy_(state["offsets"])
        self._offset_optimizer.load_state_dict(state["optimizer"])
