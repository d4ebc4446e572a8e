"""A forward pass over whole groups that computes every shared token once. Prefill and training both use it.

A prompt is a stem and then its prefix, the last P tokens. A branch's tail is the prefix, with that branch's offsets
added, followed by the group's completions. The model sees one unpadded sequence, `[stems | tails of branch 0 | ...]`;
only attention gathers it into padded rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from prism_infer.model.attention import additive_mask
from prism_infer.model.loading import hidden_states

KeysValues = dict[int, tuple[Tensor, Tensor]]  # by layer, [tokens,heads,d] each

_SHARED = -1
_MIN_ROW_TOKENS = 64


@dataclass(frozen=True)
class Group:
    prompt_ids: Sequence[int]
    completions: Sequence[Sequence[int]]


class Packing:
    """Index tensors for some groups, the same for any number of branches."""

    def __init__(self, groups: Sequence[Group], prefix_length: int, device: torch.device) -> None:
        self.stem_count = sum(max(0, len(group.prompt_ids) - prefix_length) for group in groups)
        self.stems: list[range] = []
        self.prefixes: list[range] = []
        stem_tokens: list[tuple[int, int, int, int]] = []  # id, position, offset slot, owning completion
        tail_tokens: list[tuple[int, int, int, int]] = []
        rows: list[tuple[list[int], range]] = []  # a row's queries in the tail, and its stem
        readout: list[int] = []
        for group in groups:
            prompt, length = group.prompt_ids, len(group.prompt_ids)
            split = max(0, length - prefix_length)
            stem = range(len(stem_tokens), len(stem_tokens) + split)
            prefix = range(len(tail_tokens), len(tail_tokens) + length - split)
            self.stems.append(stem)
            self.prefixes.append(prefix)
            stem_tokens += [(prompt[i], i, prefix_length, _SHARED) for i in range(split)]
            tail_tokens += [(prompt[i], i, i - length + prefix_length, _SHARED) for i in range(split, length)]
            # Short completions share a row, so that a long stem's keys are not copied for each of them.
            room = len(prefix) + max(_MIN_ROW_TOKENS, split // 2, *map(len, group.completions))
            rows.append((list(prefix), stem))
            for owner, completion in enumerate(group.completions):
                own = range(len(tail_tokens), len(tail_tokens) + len(completion) - 1)
                tail_tokens += [(token, length + i, prefix_length, owner) for i, token in enumerate(completion[:-1])]
                readout += [prefix[-1], *own]
                if len(rows[-1][0]) + len(own) > room:
                    rows.append((list(prefix), stem))
                rows[-1][0].extend(own)

        def indices(lists: Sequence[Sequence[int]]) -> Tensor:
            tensors = [torch.tensor(items, dtype=torch.long) for items in lists]
            return pad_sequence(tensors, batch_first=True, padding_value=-1).to(device)

        self.ids, self.positions, self.slots, owners = torch.tensor(stem_tokens + tail_tokens, device=device).T
        self.tail_count = len(tail_tokens)
        self.readout = torch.tensor(readout, device=device)
        stem_rows = indices(self.stems)
        queries = indices([row for row, _ in rows])
        keys = indices([[*stem, *(self.stem_count + i for i in row)] for row, stem in rows])
        self.stem_rows, self.query_rows, self.key_rows = (index.clamp(min=0) for index in (stem_rows, queries, keys))
        self.stem_outputs = (stem_rows.flatten() >= 0).nonzero()[:, 0]
        place = {token: r * queries.shape[1] + q for r, (row, _) in enumerate(rows) for q, token in enumerate(row)}
        self.tail_outputs = torch.tensor([place[token] for token in range(self.tail_count)], device=device)
        query, key = self.query_rows[:, :, None] + self.stem_count, self.key_rows[:, None, :]
        related = (owners[key] == _SHARED) | (owners[key] == owners[query])
        self.visible = (related & (self.positions[key] <= self.positions[query]) & (keys[:, None, :] >= 0))[:, None]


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
    kept: KeysValues = field(default_factory=dict)
    mask: Tensor | None = None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        packing, branches = self.packing, self.branches
        dtype = value.dtype
        query, key, value = (x[0].transpose(0, 1).to(dtype) for x in (query, key, value))
        if self.keep and layer not in self.kept:
            self.kept[layer] = (key[: self.keep].detach().clone(), value[: self.keep].detach().clone())
        if query.is_cpu and torch.is_grad_enabled():  # the CPU kernel's backward pass is twice as slow in bfloat16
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
    model: PreTrainedModel, packing: Packing, offsets: Tensor, *, stems: KeysValues | None = None, keep: int = 0
) -> tuple[Tensor, KeysValues]:
    """The hidden state that predicts each completion token, under each branch.

    Args:
        offsets: [K,P,D], already scaled.
        stems: the stems' keys and values from an earlier pass, to use as constants.
        keep: how many leading tokens' keys and values to return, detached.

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
    layout = _PackedLayout(packing, branches, stems, keep)
    hidden = hidden_states(model, inputs[None], positions[None], layout)[0, split - start :]
    return hidden.unflatten(0, (branches, -1)).index_select(1, packing.readout), layout.kept
