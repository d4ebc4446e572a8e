"""Per-token values of the logits, a chunk of tokens at a time, so that [K,tokens,V] never exists.

Each chunk yields its values and their slope with respect to the features while its logits are at hand. The backward
pass then only scales that slope, and projects again only if the head itself is trained.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prism_core import compose_logits
from prism_infer import Policy
from prism_infer.internal import HeadForm, head_form

# From a chunk's log-probs [rows,V], which it may overwrite, to a value per row and its gradient in the logits.
Target = Callable[[Tensor, slice], tuple[Tensor, Tensor]]

_IMPOSSIBLE = -1e30  # finite, so that 0 times it is 0
CHUNK_LOGITS = {"cpu": 1 << 23, "gpu": 1 << 27}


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


class Mix(NamedTuple):
    """The distributions whose logits are Σₗ factorsₗ·logits(featuresₗ)."""

    features: Tensor  # [L,T,F]
    factors: Tensor  # [L,T]

    @classmethod
    def of(cls, features: Tensor) -> "Mix":
        """Of one branch, [T,F]."""
        return cls(features[None], features.new_ones(1, len(features), dtype=torch.float32))

    def part(self, tokens: slice) -> "Mix":
        return Mix(self.features[:, tokens], self.factors[:, tokens])


class _Chunk(NamedTuple):
    rows: slice
    logprobs: Tensor  # [rows,V]
    lane_slopes: Tensor | None  # [L,rows,V], of the mixed logits in each lane's, under a cap
    weight: Tensor | None

    def in_lanes(self, gradient: Tensor) -> Tensor:
        """A gradient in the mixed logits, as one in each lane's before any cap. -> [L·rows,V]."""
        return gradient if self.lane_slopes is None else (self.lane_slopes * gradient).flatten(0, 1)


class Head(nn.Module):
    """Shares the model's output weights. It is a module so that ZeRO-3 gathers them once per call, not per chunk."""

    def __init__(self, policy: Policy, temperature: float, dtype: torch.dtype) -> None:
        super().__init__()
        form, self._tokens = head_form(policy.model), policy.vocabulary.size
        output = policy.model.get_output_embeddings() if form else None  # otherwise features are logits already
        self.weight, self.bias = getattr(output, "weight", None), getattr(output, "bias", None)
        self.form, self.temperature, self.dtype = form or HeadForm(), temperature, dtype

    def autocast(self, device: torch.device) -> torch.autocast:
        """For the forward pass whose features this head will read."""
        return torch.autocast(device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def values(self, mix: Mix, target: Target, teaches: Tensor | None = None) -> Tensor:
        """`target`'s value for each token, differentiable. -> [T].

        Args:
            teaches: [L,T], 1 for the features through which the head's own weights learn, and else 0. By default all.
        """
        features, share = mix.features, torch.ones_like(mix.factors) if teaches is None else teaches
        taught = None
        if torch.is_grad_enabled() and self.weight is not None and self.weight.requires_grad:
            taught = (features.detach() * share[..., None], share)
        if not self.form.cap:  # the logits are affine, so mix first and project once
            features = compose_logits(features, None, mix.factors, 0.0)[None]
            if taught:
                taught = ((taught[0] * mix.factors[..., None]).sum(0, True), (share * mix.factors).sum(0, True))
        needs_slope = torch.is_grad_enabled() and features.requires_grad
        with torch.autocast(features.device.type, enabled=False):
            value, slope = self(features.detach(), mix.factors, target, taught, needs_slope)
        # Added outside the module's call, so that a gradient can reach the features without firing its ZeRO hooks.
        return value + ((features - features.detach()) * slope.detach()).sum((0, 2)) if needs_slope else value

    def logprobs(self, mix: Mix) -> Tensor:
        """Whole distributions, without gradient, for a few tokens. -> [T,V]."""
        with torch.no_grad():
            return self.values(mix, lambda logprobs, _: (logprobs, logprobs))

    def forward(
        self, features: Tensor, factors: Tensor, target: Target, taught: tuple[Tensor, Tensor] | None, needs_slope: bool
    ) -> tuple[Tensor, Tensor | None]:
        values, slopes = [], []
        for chunk in self.chunks(features, factors):
            value, gradient = target(chunk.logprobs, chunk.rows)
            values.append(value)
            if needs_slope:
                gradient = chunk.in_lanes(gradient)
                slope = gradient if chunk.weight is None else gradient.to(self.dtype) @ chunk.weight
                slopes.append(slope.unflatten(0, (len(features), -1)))
        value = torch.cat(values)
        if taught:
            value = _HeadGradient.apply(self.weight, self.bias, value, self, features, factors, target, *taught)
        return value, torch.cat(slopes, 1).float() * (self.form.scale / self.temperature) if needs_slope else None

    def chunks(self, features: Tensor, factors: Tensor) -> Iterator[_Chunk]:
        """Without a cap, `features` are mixed already."""
        weight, bias = (None if p is None else p.detach().to(self.dtype) for p in (self.weight, self.bias))
        width = len(features) * (features.shape[2] if weight is None else len(weight))
        size = max(1, CHUNK_LOGITS["cpu" if features.is_cpu else "gpu"] // width)
        for start in range(0, features.shape[1], size):
            rows, lane_slopes = slice(start, start + size), None
            own = features[:, rows]
            lanes = self.form.logits(own if weight is None else F.linear(own.to(self.dtype), weight, bias))
            logits = compose_logits(lanes, None, factors[:, rows], 0.0) if self.form.cap else lanes[0]
            if self.form.cap:
                lane_slopes = (1 - (lanes / self.form.cap).square()) * factors[:, rows, None]
            logits = logits if self.temperature == 1 else logits / self.temperature
            if logits.shape[1] > self._tokens:  # rows that pad the head, which the engine never samples
                logits = logits.clone() if weight is None else logits
                logits[:, self._tokens :] = _IMPOSSIBLE
            yield _Chunk(rows, logits.log_softmax(-1), lane_slopes, weight)


class _HeadGradient(torch.autograd.Function):
    """Passes `value` through, and gives the head's weights their gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, value: Tensor, *context: Any) -> Tensor:
        ctx.context = context
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        head, features, factors, target, part, share = ctx.context
        weight = torch.zeros_like(head.weight, dtype=torch.float32)
        bias = None if head.bias is None else torch.zeros_like(head.bias, dtype=torch.float32)
        for chunk in head.chunks(features, factors):
            rows = chunk.rows
            gradient = chunk.in_lanes(target(chunk.logprobs, rows)[1])
            scale = upstream[rows] * (head.form.scale / head.temperature)
            weight += gradient.to(head.dtype).T @ (part[:, rows] * scale[:, None]).flatten(0, 1).to(head.dtype)
            if bias is not None:
                bias += (scale * share[:, rows]).flatten() @ gradient
        return weight, bias, *[None] * (1 + len(ctx.context))
