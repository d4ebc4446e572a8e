"""Where each token of some groups goes in one forward pass, so that every shared token is computed once.

A prompt is a stem and then its prefix, the last P tokens. A branch's tail is the prefix, with that branch's offsets
added, followed by the group's completions. The model sees one unpadded sequence, `[stems | tails of branch 0 | ...]`;
only attention gathers it into padded rows.

For the prompt `a b c d e` with P = 2 and the completions `f g h` and `i j`, ten tokens become eight. A completion's
last token is only predicted and never fed.

                stem        tail, once per branch
    token       a  b  c     d  e  f  g  i
    position    0  1  2     3  4  5  6  5      both completions start where the prompt ends
    slot        -  -  -     0  1  -  -  -      which of the branch's P offsets is added
    owner       -  -  -     -  -  0  0  1      a token sees the prompt and its own completion, so i does not see f
    tail index              0  1  2  3  4

    to predict  f  g  h  i  j
    readout     1  2  3  1  4                  the tail index whose hidden state predicts it
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prism_infer.model.blend import Scales, scales_tensor

_PROMPT = -1  # the owner of tokens that all of a group's completions see
_PADDING = -1
_MIN_ROW_TOKENS = 64


@dataclass(frozen=True)
class Group:
    prompt_ids: Sequence[int]
    completions: Sequence[Sequence[int]]
    scales: Scales = ()


@dataclass(frozen=True)
class Packing:
    """Index tensors for some groups, the same for any number of branches. `pack` builds it.

    Args:
        stems, prefixes: each group's, among the stem tokens and among the tail tokens.
        ids, positions, slots: [stem tokens + tail tokens]. A token without an offset has slot P.
        scales: [stem tokens + tail tokens,N], each token's group's; None if the policy is no blend.
        readout: [completion tokens], the tail token that predicts each.
        stem_rows: [groups,longest stem], the stems as rows for plain causal attention.
        query_rows, key_rows: [rows,queries] of tail tokens, and [rows,keys] of all tokens.
        visible: [rows,1,queries,keys].
        stem_outputs, tail_outputs: where each token is in its flattened rows.
    """

    stems: list[range]
    prefixes: list[range]
    ids: Tensor
    positions: Tensor
    slots: Tensor
    scales: Tensor | None
    readout: Tensor
    stem_rows: Tensor
    query_rows: Tensor
    key_rows: Tensor
    visible: Tensor
    stem_outputs: Tensor
    tail_outputs: Tensor

    @property
    def stem_count(self) -> int:
        return len(self.stem_outputs)

    @property
    def tail_count(self) -> int:
        return len(self.tail_outputs)


class _Token(NamedTuple):
    id: int
    position: int
    slot: int
    owner: int


class _AttentionRow(NamedTuple):
    stem: range
    queries: list[int]  # tail tokens: the prefix, then one or more completions


@dataclass
class _Layout:
    """The tokens of the groups so far, as lists."""

    prefix_length: int
    stem_tokens: list[_Token] = field(default_factory=list)
    tail_tokens: list[_Token] = field(default_factory=list)
    stems: list[range] = field(default_factory=list)
    prefixes: list[range] = field(default_factory=list)
    rows: list[_AttentionRow] = field(default_factory=list)
    readout: list[int] = field(default_factory=list)

    def add(self, group: Group) -> None:
        stem, prefix = self._place_prompt(group.prompt_ids)
        # Short completions share a row, so that a long stem's keys are not copied for each of them.
        room = len(prefix) + max(_MIN_ROW_TOKENS, len(stem) // 2, *map(len, group.completions))
        self.rows.append(_AttentionRow(stem, list(prefix)))
        for owner, completion in enumerate(group.completions):
            fed = self._place_completion(completion, len(group.prompt_ids), owner)
            self.readout += [prefix[-1], *fed]
            if len(self.rows[-1].queries) + len(fed) > room:
                self.rows.append(_AttentionRow(stem, list(prefix)))
            self.rows[-1].queries.extend(fed)

    def _place_prompt(self, prompt: Sequence[int]) -> tuple[range, range]:
        first_slot_at = len(prompt) - self.prefix_length  # below 0 if the prompt is shorter than the prefix
        stem_length = max(0, first_slot_at)
        stem = [_Token(prompt[i], i, self.prefix_length, _PROMPT) for i in range(stem_length)]
        prefix = [_Token(prompt[i], i, i - first_slot_at, _PROMPT) for i in range(stem_length, len(prompt))]
        self.stems.append(_extend(self.stem_tokens, stem))
        self.prefixes.append(_extend(self.tail_tokens, prefix))
        return self.stems[-1], self.prefixes[-1]

    def _place_completion(self, completion: Sequence[int], start: int, owner: int) -> range:
        fed = [_Token(token, start + i, self.prefix_length, owner) for i, token in enumerate(completion[:-1])]
        return _extend(self.tail_tokens, fed)


def pack(groups: Sequence[Group], prefix_length: int, device: torch.device) -> Packing:
    layout = _Layout(prefix_length)
    for group in groups:
        layout.add(group)
    stem_count = len(layout.stem_tokens)
    ids, positions, slots, owners = torch.tensor(layout.stem_tokens + layout.tail_tokens, device=device).T
    stem_rows = _padded(layout.stems, device)
    query_rows = _padded([row.queries for row in layout.rows], device)
    key_rows = _padded([[*row.stem, *(stem_count + i for i in row.queries)] for row in layout.rows], device)
    return Packing(
        stems=layout.stems,
        prefixes=layout.prefixes,
        ids=ids,
        positions=positions,
        slots=slots,
        scales=_token_scales(groups, layout, device),
        readout=torch.tensor(layout.readout, device=device),
        stem_rows=stem_rows.clamp(min=0),
        query_rows=query_rows.clamp(min=0),
        key_rows=key_rows.clamp(min=0),
        visible=_visibility(stem_count + query_rows.clamp(min=0), key_rows, positions, owners),
        stem_outputs=_places(layout.stems, stem_rows),
        tail_outputs=_places([row.queries for row in layout.rows], query_rows),
    )


def _token_scales(groups: Sequence[Group], layout: _Layout, device: torch.device) -> Tensor | None:
    if (scales := scales_tensor([group.scales for group in groups], device)) is None:
        return None
    tail_starts = [*(prefix.start for prefix in layout.prefixes), len(layout.tail_tokens)]
    counts = [*map(len, layout.stems), *(end - start for start, end in pairwise(tail_starts))]
    return scales.repeat(2, 1).repeat_interleave(torch.tensor(counts, device=device), 0, output_size=sum(counts))


def _extend(tokens: list[_Token], new: Sequence[_Token]) -> range:
    """Append `new`, and return where it went."""
    tokens += new
    return range(len(tokens) - len(new), len(tokens))


def _padded(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=_PADDING).to(device)


def _places(rows: Sequence[Sequence[int]], padded: Tensor) -> Tensor:
    """Each token's index in the flattened `padded`. A prefix is in all its group's rows, and the last one counts."""
    place = {token: r * padded.shape[1] + column for r, row in enumerate(rows) for column, token in enumerate(row)}
    return padded.new_tensor([place[token] for token in range(len(place))])


def _visibility(query_rows: Tensor, key_rows: Tensor, positions: Tensor, owners: Tensor) -> Tensor:
    """A query sees the keys of its prompt and of its own completion, up to its position. -> [rows,1,queries,keys]."""
    query, key = query_rows[:, :, None], key_rows[:, None, :]
    related = (owners[key] == _PROMPT) | (owners[key] == owners[query])
    return (related & (positions[key] <= positions[query]) & (key != _PADDING))[:, None]
