"""The module that DDP or DeepSpeed wraps. Its forward pass keeps the negative branch's gradient off the backbone."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from prism_infer.model.loading import folds
from prism_infer.model.packing import packed_forward
from prism_train.learner.head import Head
from prism_train.learner.objectives import Objective
from prism_train.rollout.rollouts import MicroBatch


class AsymmetricLoss(nn.Module):
    def __init__(self, model: PreTrainedModel, head: Head, objective: Objective, *, has_negative: bool) -> None:
        super().__init__()
        self.model, self.head, self.objective, self.has_negative = model, head, objective, has_negative

    def forward(self, batch: MicroBatch, offsets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """A surrogate whose gradient is the update, and the objective's sums. `offsets` is [K,P,D], scaled."""
        with torch.autocast(offsets.device.type, torch.bfloat16, enabled=self.head.dtype == torch.bfloat16):
            if not self.has_negative:
                sums = self.objective(batch, batch.features(self.model, offsets), self.head)
                return sums["loss"], _detached(sums)
            leaf = offsets[-1:].detach().clone().requires_grad_()
            if folds(self.model):
                positive, stems = packed_forward(self.model, batch.packing, offsets[:-1], keep=batch.packing.stem_count)
                negative, _ = packed_forward(self.model, batch.packing, leaf, stems=stems)
            else:
                positive, negative = batch.features(self.model, offsets[:-1]), batch.features(self.model, leaf)
            cut = negative.detach().requires_grad_()
            sums = self.objective(batch, torch.cat([positive, cut]), self.head)
        # Here and not on the engine's output, where it would fire DeepSpeed's backward hooks and skew the update.
        (at_features,) = torch.autograd.grad(sums["loss"], cut, retain_graph=True)
        (at_offsets,) = torch.autograd.grad(negative, leaf, at_features)
        return sums["loss"] + (offsets[-1:] * at_offsets).sum(), _detached(sums)


def _detached(sums: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.detach() for name, value in sums.items()}
