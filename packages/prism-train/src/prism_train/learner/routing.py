"""The negative branch moves only its prefix (the paper's Equations 16 and 17).

Its gradient could reach what the branches share in three ways. All three are closed here, and nowhere else:

1. Through the backbone. `RoutedLoss` runs the negative branch apart, and asks for its offsets' gradient alone.
2. Through the output head. `Forward` lets the head's weights learn from the positive branches' features only.
3. Through clipping, where a large negative gradient would shrink everyone's step. `Offsets` clips branch by branch.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from prism_infer.internal import folds, packed_forward
from prism_train.learner.backends import make_optimizer
from prism_train.learner.head import Head, Mix, logprob_of
from prism_train.learner.micro_batch import MicroBatch
from prism_train.ranks.cluster import Cluster
from prism_train.settings.config import TrainConfig


@dataclass(frozen=True, eq=False)
class Forward:
    """A forward pass as objectives see it. Whatever loss they build from its log-probs is routed."""

    batch: MicroBatch
    features: Tensor  # [K,T,F]
    head: Head
    has_negative: bool

    @property
    def mixture(self) -> Mix:
        """The policy that sampled."""
        return Mix(self.features, self.batch.coefficients)

    @property
    def positives(self) -> int:
        return len(self.features) - self.has_negative

    def branch_logprobs(self) -> Tensor:
        """Of each token under each branch. -> [K,T]."""
        target, is_positive = logprob_of(self.batch.tokens.repeat(len(self.features))), self._is_positive()
        return self.head.values(Mix.of(self.features.flatten(0, 1)), target, is_positive.view(1, -1)).view_as(
            is_positive
        )

    def mixture_logprobs(self) -> Tensor:
        """Of each token under the mixture. -> [T]."""
        return self.head.values(self.mixture, logprob_of(self.batch.tokens), self._is_positive())

    def _is_positive(self) -> Tensor:
        is_positive = self.features.new_ones(self.features.shape[:2], dtype=torch.float32)
        is_positive[self.positives :] = 0
        return is_positive


# From a forward pass to named values. For an update they are sums over tokens, and "loss" is minimised.
Objective = Callable[[Forward], dict[str, Tensor]]


class RoutedLoss(nn.Module):
    """The module that DDP or DeepSpeed wraps."""

    def __init__(self, model: PreTrainedModel, head: Head, blender: nn.Module | None, *, has_negative: bool) -> None:
        super().__init__()
        self.model, self.head, self.blender, self.has_negative = model, head, blender, has_negative

    def forward(self, batch: MicroBatch, offsets: Tensor, objective: Objective) -> dict[str, Tensor]:
        """The objective's values. The gradient of "loss" is the update. `offsets` is [K,P,D], scaled."""
        with self.head.autocast(offsets.device):
            if not self.has_negative:
                return objective(Forward(batch, batch.features(self.model, offsets, training=True), self.head, False))
            negative_offsets = offsets[-1:].detach().clone().requires_grad_()
            positive, negative = self._features_apart(batch, offsets[:-1], negative_offsets)
            cut = negative.detach().requires_grad_()  # the loss's own backward pass stops here
            values = objective(Forward(batch, torch.cat([positive, cut]), self.head, True))
        if not torch.is_grad_enabled():
            return values
        # Here and not on the engine's output, where it would fire DeepSpeed's backward hooks and skew the update.
        (at_features,) = torch.autograd.grad(values["loss"], cut, retain_graph=True)
        (at_offsets,) = torch.autograd.grad(negative, negative_offsets, at_features)
        carrier = ((offsets[-1:] - offsets[-1:].detach()) * at_offsets).sum()  # 0, with `at_offsets` as its gradient
        return values | {"loss": values["loss"] + carrier}

    def _features_apart(self, batch: MicroBatch, positive: Tensor, negative: Tensor) -> tuple[Tensor, Tensor]:
        """In two passes. The second takes the stems from the first, as constants."""
        model = self.model
        if not folds(model):
            return batch.features(model, positive), batch.features(model, negative)
        features, stems = packed_forward(model, batch.packing, positive, keep=True, training=True)
        return features, packed_forward(model, batch.packing, negative, stems=stems, training=True)[0]


class Offsets:
    """The branches' offsets [K,P,D], with their own optimizer.

    They stay outside the wrapped module, where they would share its clipping and DeepSpeed would round them to
    bfloat16. A lone branch is an ordinary model, and its offsets stay zero.
    """

    def __init__(self, start: Tensor, config: TrainConfig, cluster: Cluster) -> None:
        self.values = nn.Parameter(start.to(cluster.device, copy=True), requires_grad=len(start) > 1)
        self.optimizer = make_optimizer([self.values], config, weight_decay=0.0)
        self._cluster, self._max_norm = cluster, config.max_grad_norm or math.inf

    def settle_gradient(self) -> bool:
        """Average it over the ranks, and clip each branch's alone. Returns whether it is finite."""
        if self.values.grad is None:
            return True
        gradient = self._cluster.sum(self.values.grad) / self._cluster.size
        self.values.grad = gradient.renorm(2, 0, self._max_norm)
        return bool(gradient.isfinite().all())

    def step(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {"offsets": self.values.detach(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.values.data.copy_(state["offsets"])
        self.optimizer.load_state_dict(state["optimizer"])
