"""Penalties, biases and bans. They act on the mixed logits, since a negative coefficient would reverse them."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from prism_infer.engine.work import Row


def adjusted(logits: Tensor, rows: Sequence[Row]) -> Tensor | None:
    """A copy of the logits [rows,V] as the rows' settings change them, or None if no row's do."""
    if not (chosen := [(index, row) for index, row in enumerate(rows) if row.is_adjusted]):
        return None
    logits, size = logits.clone(memory_format=torch.contiguous_format), logits.shape[1]
    flat = logits.view(-1)
    if factors := {index * size + token: factor for index, row in chosen for token, factor in _factors(row, size)}:
        places, values = _entries(factors, logits)
        flat[places] = torch.where(flat[places] > 0, flat[places] / values, flat[places] * values)
    if shifts := {index * size + token: shift for index, row in chosen for token, shift in _shifts(row, size).items()}:
        flat.index_add_(0, *_entries(shifts, logits))
    if guided := {index: row.guide.allowed() for index, row in chosen if row.guide}:
        banned = torch.from_numpy(~np.stack(list(guided.values()))).to(logits.device, non_blocking=True)
        places = torch.tensor(list(guided)).to(logits.device, non_blocking=True)
        logits[places] = logits[places].masked_fill_(banned, -torch.inf)
    return logits


def _factors(row: Row, size: int) -> list[tuple[int, float]]:
    factor = float(row.sampling.repetition_penalty)
    seen = {*row.prompt_ids, *row.completion.token_ids} if factor != 1 else ()
    return [(token, factor) for token in seen if token < size]


def _shifts(row: Row, size: int) -> dict[int, float]:
    sampling, tokens = row.sampling, row.completion.token_ids
    shifts = {token: float(bias) for token, bias in (sampling.logit_bias or {}).items()}
    if sampling.presence_penalty or sampling.frequency_penalty:
        for token, count in Counter(tokens).items():
            shifts[token] = shifts.get(token, 0.0) - sampling.presence_penalty - count * sampling.frequency_penalty
    if len(tokens) < sampling.min_tokens:
        shifts |= {token: -torch.inf for token in row.stop_ids if 0 <= token < size}
    return shifts


def _entries(values: dict[int, float], logits: Tensor) -> tuple[Tensor, Tensor]:
    places, numbers = torch.tensor(list(values)), torch.tensor(list(values.values()))
    return places.to(logits.device, non_blocking=True), numbers.to(logits.device, non_blocking=True)
