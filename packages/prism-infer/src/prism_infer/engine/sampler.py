"""Drawing one token per row, each with its own settings and random generator."""

from collections.abc import Sequence

import torch
from torch import Tensor

from prism_infer.engine.request import Sampling
from prism_infer.engine.work import Draw, Logits, Work


def draw_tokens(logits: Logits, work: Work) -> list[Draw]:
    settings = [row.sampling for row in work.rows]
    logprobs = tempered_logprobs(logits.mixture, settings)
    tokens = sample(logprobs, settings, [row.generator for row in work.rows])
    drawn = torch.stack([tokens.float(), logprobs.gather(1, tokens[:, None])[:, 0]], 1).tolist()  # one device read
    draws = [Draw(int(token), logprob) for token, logprob in drawn]
    for index, (draw, sampling) in enumerate(zip(draws, settings, strict=True)):
        if sampling.top_logprobs:
            values, ids = logprobs[index].topk(min(sampling.top_logprobs, logprobs.shape[1]))
            draw.top_logprobs = dict(zip(ids.tolist(), values.tolist(), strict=True))
        if branches := logits.branches.get(index):
            own = tempered_logprobs(torch.stack(list(branches.values())), [sampling] * len(branches))
            draw.branch_logprobs = dict(zip(branches, own[:, draw.token].tolist(), strict=True))
    return draws


def tempered_logprobs(logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """[rows,V] -> [rows,V]."""
    temperatures = [1.0 if sampling.greedy else sampling.temperature for sampling in settings]
    if any(temperature != 1 for temperature in temperatures):
        logits = logits / logits.new_tensor(temperatures)[:, None]
    return logits.log_softmax(-1)


def sample(logprobs: Tensor, settings: Sequence[Sampling], generators: Sequence[torch.Generator]) -> Tensor:
    """Gumbel-max sampling. [rows,V] -> [rows].

    Inverting the cumulative distribution would be cheaper, but there the rounding that differs between batch
    shapes moves thousands of boundaries, and a seeded request would depend on its neighbours.
    """
    if all(sampling.greedy for sampling in settings):
        return logprobs.max(-1).indices
    uniform = torch.full_like(logprobs, 0.5)
    for row, (sampling, generator) in enumerate(zip(settings, generators, strict=True)):
        if not sampling.greedy:
            uniform[row].uniform_(1e-20, 1, generator=generator)
    scores = uniform.log_().neg_().clamp_(min=1e-20).log_().neg_().add_(logprobs)
    for row, sampling in enumerate(settings):
        if not sampling.greedy and (sampling.top_k or sampling.top_p < 1):
            scores[row].masked_fill_(logprobs[row] < _cutoff(logprobs[row], sampling), -torch.inf)
    return scores.max(-1).indices


def _cutoff(logprobs: Tensor, sampling: Sampling) -> Tensor:
    """The lowest log-prob that top-k, then top-p, keeps."""
    ranked = logprobs.topk(min(sampling.top_k or len(logprobs), len(logprobs))).values
    if sampling.top_p == 1:
        return ranked[-1]
    kept = (ranked.softmax(0).cumsum(0)[:-1] < sampling.top_p).sum()
    return ranked.gather(0, kept[None])
