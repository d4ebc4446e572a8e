"""Drawing a token for every row at once, each with its own settings, from noise that its seed and position decide."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prism_infer.engine.adjustments import adjusted
from prism_infer.engine.request import Sampling
from prism_infer.engine.work import Draw, Logits, Row

_SHELF = 256  # tokens
_LIKELY = 1024  # top-p nearly always ends among this many tokens
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def draw_tokens(logits: Logits, rows: Sequence[Row]) -> list[Draw]:
    settings = [row.sampling for row in rows]
    tempered = _tempered(logits.mixture, settings)
    probabilities = tempered.softmax(-1)
    if (changed := adjusted(logits.mixture, rows)) is None:
        tokens = _choose(tempered, probabilities, rows)
    else:  # the log-probs that are reported stay the mixture's own
        changed = _tempered(changed, settings)
        tokens = _choose(changed, changed.softmax(-1), rows)
    chances = probabilities.gather(1, tokens[:, None]).clamp(min=torch.finfo(torch.float32).tiny)
    columns = [tokens[:, None].float(), chances.log()]
    if most := min(max(sampling.top_logprobs for sampling in settings), tempered.shape[1]):
        values, ids = tempered.log_softmax(-1).topk(most)
        columns += [ids.float(), values]
    draws = []
    for sampling, (token, logprob, *top) in zip(settings, torch.cat(columns, 1).cpu().tolist(), strict=True):
        draws.append(Draw(int(token), logprob))
        if sampling.top_logprobs:
            draws[-1].top_logprobs = dict(zip(map(int, top[:most][: sampling.top_logprobs]), top[most:], strict=False))
    for index, branches in logits.branches.items():
        own = _tempered(torch.stack(list(branches.values())), settings[index : index + 1]).log_softmax(-1)
        draws[index].branch_logprobs = dict(zip(branches, own[:, draws[index].token].tolist(), strict=True))
    return draws


def _choose(logits: Tensor, probabilities: Tensor, rows: Sequence[Row]) -> Tensor:
    settings = [row.sampling for row in rows]
    if all(greedy := [sampling.greedy for sampling in settings]):
        return logits.max(-1).indices
    if any(shares := [float(sampling.min_p) for sampling in settings]):
        least = probabilities.amax(1) * _like(shares, logits)
        probabilities = probabilities.masked_fill(probabilities < least[:, None], 0)
        probabilities /= probabilities.sum(1, keepdim=True)
    tokens = _sample(_truncated(probabilities, settings), rows)
    return torch.where(_like(greedy, tokens), logits.max(-1).indices, tokens) if any(greedy) else tokens


def _tempered(logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
    temperatures = [1.0 if sampling.greedy else float(sampling.temperature) for sampling in settings]
    return logits if set(temperatures) == {1} else logits / _like(temperatures, logits)[:, None]


def _truncated(probabilities: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """With 0 for what top-k, and then top-p, leave out."""
    size = probabilities.shape[1]
    limits = [(size, 1.0) if s.greedy else (min(s.top_k or size, size), float(s.top_p)) for s in settings]
    if not (chosen := [index for index, limit in enumerate(limits) if limit != (size, 1)]):
        return probabilities
    index, counts = _like(chosen, probabilities), [limits[row][0] for row in chosen]
    own, shares = probabilities[index], _like([limits[row][1] for row in chosen], probabilities)
    # Sorting is slow on a CPU, where looking at a result costs nothing.
    few = min(size, max(count if count < size else _LIKELY for count in counts)) if own.is_cpu else max(counts)
    top_k = _like(counts, own)
    least, settled = _cutoffs(own, top_k, shares, few)
    if own.is_cpu and not settled.all():
        least[~settled] = _cutoffs(own[~settled], top_k[~settled], shares[~settled], size)[0]
    cutoffs = probabilities.new_zeros(len(settings)).index_copy_(0, index, least)
    return probabilities.masked_fill(probabilities < cutoffs[:, None], 0)


def _cutoffs(probabilities: Tensor, top_k: Tensor, top_p: Tensor, among: int) -> tuple[Tensor, Tensor]:
    """The least probability that each row keeps, and whether its likeliest `among` tokens sufficed to tell."""
    ranked = probabilities.topk(among).values
    sums, last = ranked.cumsum(1), top_k.clamp(max=among) - 1
    wanted = top_p * torch.where(top_k <= among, sums.gather(1, last[:, None])[:, 0], 1)
    kept = torch.where(top_p < 1, (sums < wanted[:, None]).sum(1).minimum(last), last)
    return ranked.gather(1, kept[:, None])[:, 0], (top_k <= among) | (sums[:, -1] >= wanted)


def _sample(probabilities: Tensor, rows: Sequence[Row]) -> Tensor:
    """Pick a shelf of the vocabulary by its mass, and then a token on it, each as the winner of an exponential race.

    That is exact, with a few hundred random numbers a row. Inverting the cumulative distribution would need only one,
    but there the rounding that differs between batches moves thousands of boundaries, and a reply would depend on its
    neighbours.
    """
    count, size = probabilities.shape
    shelves = (F.pad(probabilities, (0, -size % _SHELF)) if size % _SHELF else probabilities).view(count, -1, _SHELF)
    times = torch.from_numpy(_exponentials(rows, shelves.shape[1] + _SHELF)).to(shelves.device, non_blocking=True)
    shelf = (shelves.sum(2) / times[:, _SHELF:]).argmax(1)
    on_shelf = shelves[torch.arange(count, device=shelf.device), shelf]
    return (shelf * _SHELF + (on_shelf / times[:, :_SHELF]).argmax(1)).clamp(max=size - 1)


def _exponentials(rows: Sequence[Row], count: int) -> np.ndarray:
    """From SplitMix64, whose every output can be computed alone. -> [rows,count]."""
    seeds, steps = np.array([(row.seed, len(row.completion.token_ids)) for row in rows], dtype=np.uint64).T
    starts = _scrambled(_scrambled(seeds + _GOLDEN) + steps * _GOLDEN)
    bits = _scrambled(starts[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)
    return -np.log(((bits >> np.uint64(12)).view(np.int64) + 0.5) / 2**52).astype(np.float32)


def _scrambled(state: np.ndarray) -> np.ndarray:
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)


def _like(values: Sequence[float], other: Tensor) -> Tensor:
    """On its device, without waiting for the pass that is still running there."""
    return torch.tensor(values).to(other.device, non_blocking=True)
