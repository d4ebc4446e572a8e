"""A forward pass over a `Packing`, which computes every shared token once. Prefill and training both use it."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from prism_infer.model.attention import additive_mask
from prism_infer.model.blend import set_scales
from prism_infer.model.features import hidden_states
from prism_infer.model.packing import Packing

KeysValues = dict[int, tuple[Tensor, Tensor]]  # by layer, [tokens,heads,d] each


def _attend_rows(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Token-major attention, causal without a mask. [rows,T,heads,d] -> [rows·T,heads,d]."""
    if query.is_cuda:  # the memory-efficient kernel, the one that takes masks, has no grouped heads
        key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    with torch.autocast(query.device.type, enabled=False):
        output = F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=not query.is_cuda
        )
    return output.transpose(1, 2).flatten(0, 1)


def _gather(tokens: Tensor, rows: Tensor) -> Tensor:
    return tokens.index_select(0, rows.flatten()).unflatten(0, rows.shape)


@dataclass
class _PackedLayout:
    packing: Packing
    branches: int
    given_stems: KeysValues | None
    keep: int
    training: bool
    kept: KeysValues = field(default_factory=dict)
    mask: Tensor | None = None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        packing, branches = self.packing, self.branches
        dtype = value.dtype
        query, key, value = (x[0].transpose(0, 1).to(dtype) for x in (query, key, value))
        if self.keep and layer not in self.kept:
            self.kept[layer] = (key[: self.keep].detach().clone(), value[: self.keep].detach().clone())
        if query.is_cpu and self.training:  # the CPU kernel's backward pass is twice as slow in bfloat16
            query, key, value = query.float(), key.float(), value.float()
        if self.mask is None:
            self.mask = additive_mask(packing.visible, value.dtype)
        sizes = [len(query) - branches * packing.tail_count, branches * packing.tail_count]
        stem, tail = zip(*(x.split(sizes) for x in (query, key, value)), strict=True)

        # All branches have the same mask, so they go through one call as extra heads.
        query, key, value = (x.unflatten(0, (branches, -1)).transpose(0, 1).flatten(1, 2) for x in tail)
        if packing.stem_count:
            stem_key, stem_value = stem[1:] if self.given_stems is None else self.given_stems[layer]
            key = torch.cat([stem_key.repeat(1, branches, 1), key])
            value = torch.cat([stem_value.repeat(1, branches, 1), value])
        key, value = _gather(key, packing.key_rows), _gather(value, packing.key_rows)
        output = _attend_rows(_gather(query, packing.query_rows), key, value, self.mask, scale)
        output = output.index_select(0, packing.tail_outputs).unflatten(1, (branches, -1)).transpose(0, 1).flatten(0, 1)
        if sizes[0]:
            query, key, value = (_gather(x, packing.stem_rows) for x in stem)
            stems = _attend_rows(query, key, value, None, scale).index_select(0, packing.stem_outputs)
            output = torch.cat([stems, output])
        return output[None].to(dtype)


def packed_forward(
    model: PreTrainedModel,
    packing: Packing,
    offsets: Tensor,
    *,
    stems: KeysValues | None = None,
    keep: int = 0,
    training: bool = False,
) -> tuple[Tensor, KeysValues]:
    """The hidden state that predicts each completion token, under each branch.

    Args:
        offsets: [K,P,D], already scaled.
        stems: the stems' keys and values from an earlier pass, to use as constants.
        keep: how many leading tokens' keys and values to return, detached.
        training: compute as an update does, with or without a gradient, so that both passes round alike.

    Returns:
        [K,tokens,D], and the kept keys and values.
    """
    branches, split = len(offsets), packing.stem_count
    embeddings = model.get_input_embeddings()(packing.ids)
    shifts = F.pad(offsets, (0, 0, 0, 1)).index_select(1, packing.slots[split:])
    tails = (embeddings[split:] + shifts).to(embeddings.dtype).flatten(0, 1)
    start = 0 if stems is None else split
    inputs = torch.cat([embeddings[start:split], tails])
    positions = torch.cat([packing.positions[start:split], packing.positions[split:].repeat(branches)])
    set_scales(model, None if packing.scales is None else packing.scales[start:])  # a blend has one branch
    layout = _PackedLayout(packing, branches, stems, keep, training)
    hidden = hidden_states(model, inputs[None], positions[None], layout)[0, split - start :]
    return hidden.unflatten(0, (branches, -1)).index_select(1, packing.readout), layout.kept
