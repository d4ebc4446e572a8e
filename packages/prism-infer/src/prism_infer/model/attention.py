"""An attention implementation that defers to a layout passed to `forward`, and is SDPA without one."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IMPLEMENTATION = "prism"
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "head_mask")


class Layout(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """[rows,heads,T,d] each -> [rows,T,heads,d]."""


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Finite, so that a padding query which sees nothing gives no NaN."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min / 2)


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
    if prism_layout is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if extras := [name for name in _UNSUPPORTED if options.get(name) is not None]:
        raise NotImplementedError(f"a layout has no {extras[0]}")
    layer: Any = module.layer_idx
    return prism_layout.attend(layer, query, key, value, options.get("scaling")), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
