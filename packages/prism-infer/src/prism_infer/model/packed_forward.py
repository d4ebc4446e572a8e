"""A forward pass over a `Packing`, which computes every shared token once, for training."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from prism_infer.model.attention import Scoring
from prism_infer.model.blend import set_scales
from prism_infer.model.features import hidden_states
from prism_infer.model.packed_attention import Attention
from prism_infer.model.packing import Packing

KeysValues = dict[int, tuple[Tensor, Tensor]]  # by layer, [tokens,heads,d] each


@dataclass
class _PackedLayout:
    packing: Packing
    branches: int
    given_stems: KeysValues | None
    keep: bool
    training: bool
    kept: KeysValues = field(default_factory=dict)
    attentions: dict[tuple[int | None, bool, bool], Attention] = field(default_factory=dict)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        packing, branches, dtype = self.packing, self.branches, value.dtype
        if self.keep and layer not in self.kept:
            self.kept[layer] = (
                key[: packing.stem_count].detach().clone(),
                value[: packing.stem_count].detach().clone(),
            )
        if query.is_cpu and self.training:  # the CPU kernel's backward pass is twice as slow in bfloat16
            query, key, value = query.float(), key.float(), value.float()
        sizes = [len(query) - branches * packing.tail_count, branches * packing.tail_count]
        stem, tail = zip(*(x.split(sizes) for x in (query, key, value)), strict=True)

        # All branches have the same mask, so they go through one call as extra heads.
        query, key, value = (x.unflatten(0, (branches, -1)).transpose(0, 1).flatten(1, 2) for x in tail)
        if packing.stem_count:
            stem_key, stem_value = stem[1:] if self.given_stems is None else self.given_stems[layer]
            key = torch.cat([stem_key.repeat(1, branches, 1), key])
            value = torch.cat([stem_value.repeat(1, branches, 1), value])
        in_branches = scoring if scoring.sinks is None else scoring._replace(sinks=scoring.sinks.repeat(branches))
        output = self._attention(scoring, of_stems=False)(query, key, value, in_branches)
        output = output.unflatten(1, (branches, -1)).transpose(0, 1).flatten(0, 1)
        if sizes[0]:
            output = torch.cat([self._attention(scoring, of_stems=True)(stem[0], stem[1], stem[2], scoring), output])
        return output.to(dtype)

    def _attention(self, scoring: Scoring, *, of_stems: bool) -> Attention:
        if (kind := (scoring.window, scoring.fuses, of_stems)) not in self.attentions:
            self.attentions[kind] = Attention(self.packing, scoring, of_stems=of_stems)
        return self.attentions[kind]


def packed_forward(
    model: PreTrainedModel,
    packing: Packing,
    offsets: Tensor,
    *,
    stems: KeysValues | None = None,
    keep: bool = False,
    training: bool = False,
) -> tuple[Tensor, KeysValues]:
    """The hidden state that predicts each completion token, under each branch.

    Args:
        offsets: [K,P,D], already scaled.
        stems: the stems' keys and values from an earlier pass, to use as constants.
        keep: return the stems' keys and values, detached.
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
    hidden = hidden_states(model, inputs, positions, layout)[split - start :]
    return hidden.unflatten(0, (branches, -1)).index_select(1, packing.readout), layout.kept
