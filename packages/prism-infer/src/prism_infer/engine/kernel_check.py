"""The attention kernel against the torch path, on random values in a ragged batch."""

import numpy as np
import torch

from prism_infer.engine.blocks import BLOCK
from prism_infer.engine.ragged import STEM, TAIL, Ragged, Span, Token, slots_at
from prism_infer.engine.torch_attention import TorchAttention
from prism_infer.model.attention import Scoring

# The stem's keys, how many of them are new, and then each tail's lanes, positions, and how many of those are new.
_GROUPS = [
    (150, 0, [(4, 40, 1), (2, 7, 1), (4, 1, 1)]),  # samples of one prompt
    (0, 0, [(3, 2, 2)]),  # a prompt that is all prefix
    (17, 0, [(1, 70, 1)]),
    (101, 37, []),  # a chunk of a long prompt
    (20, 20, [(3, 4, 4)]),
]


def kernel_error(device: torch.device, dtype: torch.dtype, *, heads: tuple[int, int], size: int) -> float:
    """The largest gap to the reference in float32, with and without a window, cap and sinks. Values are near 1."""
    from prism_infer.engine.kernels import KernelAttention, tiles_of

    ragged, random = _ragged(), torch.Generator().manual_seed(0)
    tokens, spans = Token(*ragged.tokens), Span(*ragged.spans.T)
    used = slots_at(ragged.table, np.concatenate(list(map(np.arange, spans.address, spans.address + spans.keys))))  # type: ignore[call-overload]
    entries = torch.full((len(ragged.table) * BLOCK, 2, heads[1], size), torch.nan)  # no other slot may be read
    entries[used] = torch.randn(len(used), 2, heads[1], size, generator=random)
    query = torch.randn(ragged.tokens.shape[1], sum(heads), size, generator=random)
    query, entries = query.to(device, dtype)[:, : heads[0]], entries.to(device, dtype)
    tables = (tiles_of(ragged.spans, heads[0] // heads[1]), ragged.table, tokens.position, tokens.lane)
    kernel, reference = KernelAttention(*(torch.tensor(x, device=device) for x in tables)), TorchAttention(ragged)
    sinks = torch.randn(heads[0], generator=random).to(device)
    gaps = [
        (kernel(query, entries, scoring) - reference(query.float(), entries.float(), scoring)).abs().max()
        for scoring in (Scoring(size**-0.5), Scoring(size**-0.5, 30, 1.5, sinks))
    ]
    return torch.stack(gaps).max().item()


def _ragged() -> Ragged:
    tokens: list[Token] = []
    spans, address = [], 0
    for stem, new, tails in _GROUPS:
        first, stem_address = len(tokens), address
        tokens += [Token(0, position, 0, 0, 0) for position in range(stem - new, stem)]
        address += stem + 3
        for lanes, length, fed in tails:
            spans.append(Span(len(tokens), fed * lanes, address, length * lanes, lanes, stem, TAIL))
            tokens += [Token(0, stem + at, lane, 0, 0) for at in range(length - fed, length) for lane in range(lanes)]
            address += length * lanes + 3
        if stem:
            spans.append(Span(first, len(tokens) - first, stem_address, stem, 1, 0, STEM))
    table = np.random.default_rng(0).permutation(address // BLOCK + 1)
    return Ragged(np.array(tokens).T, np.array(spans), table, None, [], np.empty((2, 0)))
