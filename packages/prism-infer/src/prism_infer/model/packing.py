"""Where each token of some groups goes in one forward pass, so that every shared token is computed once.

A prompt is a stem and then its prefix, the last P tokens. A branch's tail is the prefix, with that branch's offsets
added, followed by the group's completions. The model sees one unpadded sequence, `[stems | tails of branch 0 | ...]`;
only attention gathers it into rows.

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
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from prism_infer.model.blend import Scales, scales_tensor

PROMPT = -1  # the owner of tokens that all of a group's completions see


@dataclass(frozen=True)
class Group:
    prompt_ids: Sequence[int]
    completions: Sequence[Sequence[int]]
    scales: Scales = ()


class Place(NamedTuple):
    """Where a group is: its stem among the stem tokens, and the rest among the tail tokens."""

    stem: range
    prefix: range
    completions: list[range]


@dataclass(frozen=True, eq=False)
class Packing:
    """Index tensors for some groups, the same for any number of branches. `pack` builds it.

    Args:
        ids, positions, slots, owners: [stem tokens + tail tokens]. A token without an offset has slot P.
        scales: [stem tokens + tail tokens,N], each token's group's; None if the policy is no blend.
        readout: [completion tokens], the tail token that predicts each.
    """

    places: list[Place]
    stem_count: int
    ids: Tensor
    positions: Tensor
    slots: Tensor
    owners: Tensor
    scales: Tensor | None
    readout: Tensor
    host_positions: np.ndarray

    @property
    def tail_count(self) -> int:
        return len(self.ids) - self.stem_count


class _Token(NamedTuple):
    id: int
    position: int
    slot: int
    owner: int
    group: int


@dataclass
class _Layout:
    """The tokens of the groups so far, as lists."""

    prefix_length: int
    stem_tokens: list[_Token] = field(default_factory=list)
    tail_tokens: list[_Token] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    readout: list[int] = field(default_factory=list)

    def add(self, group: Group) -> None:
        prompt, number, no_slot = group.prompt_ids, len(self.places), self.prefix_length
        first_slot_at = len(prompt) - self.prefix_length  # below 0 if the prompt is shorter than the prefix
        stem_length = max(0, first_slot_at)
        stem = [_Token(prompt[i], i, no_slot, PROMPT, number) for i in range(stem_length)]
        prefix = [_Token(prompt[i], i, i - first_slot_at, PROMPT, number) for i in range(stem_length, len(prompt))]
        place = Place(_extend(self.stem_tokens, stem), _extend(self.tail_tokens, prefix), [])
        for owner, completion in enumerate(group.completions):
            fed = [_Token(token, at, no_slot, owner, number) for at, token in enumerate(completion[:-1], len(prompt))]
            place.completions.append(_extend(self.tail_tokens, fed))
            self.readout += [place.prefix[-1], *place.completions[-1]]
        self.places.append(place)


def pack(groups: Sequence[Group], prefix_length: int, device: torch.device) -> Packing:
    layout = _Layout(prefix_length)
    for group in groups:
        layout.add(group)
    columns = np.array(layout.stem_tokens + layout.tail_tokens).T.copy()
    ids, positions, slots, owners, numbers = torch.from_numpy(columns).to(device)
    scales = scales_tensor([group.scales for group in groups], device)
    return Packing(
        places=layout.places,
        stem_count=len(layout.stem_tokens),
        ids=ids,
        positions=positions,
        slots=slots,
        owners=owners,
        scales=None if scales is None else scales[numbers],
        readout=torch.tensor(layout.readout, device=device),
        host_positions=columns[1],
    )


def _extend(tokens: list[_Token], new: Sequence[_Token]) -> range:
    """Append `new`, and return where it went."""
    tokens += new
    return range(len(tokens) - len(new), len(tokens))
