"""Per-token values of the logits, a chunk of tokens at a time, so that [K,tokens,V] never exists.

Each chunk yields its values and their slope with respect to the features while its logits are at hand. The backward
pass then only scales that slope, and projects again only if the head itself is trained.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prism_infer import Policy
from prism_infer.internal import folds

# From a chunk's log-probs [rows,V], which it may overwrite, to a value per row and its gradient in the logits.
Target = Callable[[Tensor, slice], tuple[Tensor, Tensor]]

_IMPOSSIBLE = -1e30  # finite, so that 0 times it is 0
CHUNK_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 27}


def logprob_of(tokens: Tensor) -> Target:
    def target(logprobs: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        index = tokens[rows, None]
        value = logprobs.gather(1, index)
        return value[:, 0], logprobs.exp_().neg_().scatter_(1, index, -value.expm1())

    return target


def kl_to(teacher_logprobs: Callable[[slice], Tensor]) -> Target:
    """KL(student ‖ teacher) over the whole vocabulary."""

    def target(logprobs: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        gap = logprobs - teacher_logprobs(rows)
        value = torch.linalg.vecdot(logprobs.exp_(), gap)
        return value, gap.sub_(value[:, None]).mul_(logprobs)

    return target


class Head(nn.Module):
    """Shares the model's output weights. It is a module so that ZeRO-3 gathers them once per call, not per chunk."""

    def __init__(self, policy: Policy, temperature: float, dtype: torch.dtype) -> None:
        super().__init__()
        model, self._tokens = policy.model, policy.vocabulary.size
        output = model.get_output_embeddings() if folds(model) else None  # other models' features are logits already
        self.weight, self.bias = getattr(output, "weight", None), getattr(output, "bias", None)
        self.temperature, self.dtype = temperature, dtype

    def autocast(self, device: torch.device) -> torch.autocast:
        """For the forward pass whose features this head will read."""
        return torch.autocast(device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def values(self, features: Tensor, target: Target, trained: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """`target`'s value for each row of `features` [rows,F], differentiable. -> [rows].

        Args:
            trained: the part of the features, and the share of the bias, through which the head's weights learn.
                By default all.
        """
        needs_slope = torch.is_grad_enabled() and features.requires_grad
        with torch.autocast(features.device.type, enabled=False):
            value, slope = self(features.detach(), target, trained, needs_slope)
        # Added outside the module's call, so that a gradient can reach the features without firing its ZeRO hooks.
        return value + ((features - features.detach()) * slope.detach()).sum(-1) if needs_slope else value

    def logprobs(self, features: Tensor) -> Tensor:
        """Whole distributions, without gradient, for a few rows. [rows,F] -> [rows,V]."""
        with torch.no_grad():
            return self.values(features, lambda logprobs, _: (logprobs, logprobs))

    def forward(
        self, features: Tensor, target: Target, trained: tuple[Tensor, Tensor] | None, needs_slope: bool
    ) -> tuple[Tensor, Tensor | None]:
        values, slopes = [], []
        for rows, logprobs, weight in self.chunks(features):
            value, gradient = target(logprobs, rows)
            values.append(value)
            if needs_slope:
                slopes.append(gradient if weight is None else gradient.to(self.dtype) @ weight)
        value = torch.cat(values)
        if torch.is_grad_enabled() and self.weight is not None and self.weight.requires_grad:
            part, share = trained or (features, torch.ones_like(value))
            value = _HeadGradient.apply(self.weight, self.bias, value, self, features, target, part.detach(), share)
        return value, torch.cat(slopes).float() / self.temperature if needs_slope else None

    def chunks(self, features: Tensor) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        weight, bias = (None if p is None else p.detach().to(self.dtype) for p in (self.weight, self.bias))
        size = max(1, CHUNK_LOGITS[features.device.type] // (features.shape[1] if weight is None else len(weight)))
        for start in range(0, len(features), size):
            rows = slice(start, start + size)
            logits = features[rows] if weight is None else F.linear(features[rows].to(self.dtype), weight, bias)
            logits = logits.float() if self.temperature == 1 else logits.float() / self.temperature
            if logits.shape[1] > self._tokens:  # rows that pad the head, which the engine never samples
                logits = logits.clone() if weight is None else logits
                logits[:, self._tokens :] = _IMPOSSIBLE
            yield rows, logits.log_softmax(-1), weight


class _HeadGradient(torch.autograd.Function):
    """Passes `value` through, and gives the head's weights their gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, value: Tensor, *context: Any) -> Tensor:
        ctx.context = context
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        head, features, target, part, share = ctx.context
        weight = torch.zeros_like(head.weight, dtype=torch.float32)
        bias = None if head.bias is None else torch.zeros_like(head.bias, dtype=torch.float32)
        for rows, logprobs, _ in head.chunks(features):
            gradient, scale = target(logprobs, rows)[1], upstream[rows] / head.temperature
            weight += gradient.to(head.dtype).T @ (part[rows] * scale[:, None]).to(head.dtype)
            if bias is not None:
                bias += (scale * share[rows]) @ gradient
        return weight, bias, *[None] * (1 + len(ctx.context))
