"""An attention implementation that defers to a layout passed to `forward`, and is ordinary attention without one."""

from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IMPLEMENTATION = "prism"
_UNSUPPORTED = ("position_bias", "head_mask")


class Scoring(NamedTuple):
    """How a layer scores keys: cap·tanh(scale·q·k / cap), among the last `window` positions.

    `sinks` has a further score for each head, of a key whose value is zero.
    """

    scale: float
    window: int | None = None
    cap: float | None = None
    sinks: Tensor | None = None

    @property
    def fuses(self) -> bool:
        """Whether SDPA can do it, given a mask."""
        return not self.cap and self.sinks is None


class Layout(Protocol):
    """Knows which tokens of a pass see which."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """[tokens,heads,d] each -> [tokens,heads,d]."""


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Finite, so that a padding query which sees nothing gives no NaN."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min / 2)


def attend_plainly(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """Attention written out, for what fused kernels lack. It holds all the scores, in float32.

    Args:
        query, key, value: [rows,heads,T,d], with the query's heads a multiple of the others'.
        mask: additive, [rows,1,queries,keys].

    Returns:
        The output, and the log-sum-exp of each query's scores [rows,heads,queries], both without any sinks.
    """
    grouped = query.float().unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("rhgqd,rhkd->rhgqk", grouped * scoring.scale, key.float())
    if scoring.cap:
        scores = scoring.cap * (scores / scoring.cap).tanh()
    scores = scores + mask[:, :, None]
    output = torch.einsum("rhgqk,rhkd->rhgqd", scores.softmax(-1), value.float())
    return output.flatten(1, 2).to(query.dtype), scores.logsumexp(-1).flatten(1, 2)


def with_sinks(output: Tensor, log_sums: Tensor, sinks: Tensor | None) -> Tensor:
    """Outputs [...,heads,d], less the weight that goes to the sinks [heads]."""
    return output if sinks is None else output * (log_sums - sinks).sigmoid()[..., None].to(output.dtype)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    prism_layout: Layout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    scoring = Scoring(scale, options.get("sliding_window") or None, options.get("softcap"), options.get("s_aux"))
    if prism_layout is not None:
        if extras := [name for name in _UNSUPPORTED if options.get(name) is not None]:
            raise NotImplementedError(f"a layout has no {extras[0]}")
        layer: Any = module.layer_idx
        query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
        if (size := value.shape[-1]) < key.shape[-1]:  # so that the pool has one shape
            value = F.pad(value, (0, key.shape[-1] - size))
        return prism_layout.attend(layer, query, key, value, scoring)[None, ..., :size], None
    if scoring.fuses:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if attention_mask is None:  # which stands for SDPA's causal mask
        attention_mask = query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool)
        attention_mask = attention_mask.tril() if query.shape[2] > 1 else attention_mask
    mask = additive_mask(attention_mask, torch.float32) if attention_mask.dtype == torch.bool else attention_mask
    output, log_sums = (x.transpose(1, 2) for x in attend_plainly(query, key, value, mask, scoring))
    return with_sinks(output, log_sums, scoring.sinks).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
