"""Two ways to steer with policies that were each trained on one reward."""

from collections.abc import Sequence
from typing import Any

import torch

from prism_infer import Engine, Policy
from prism_infer.internal import Cache, Feed, Logits, Row, Runner, Work, free_gb, round_unbiased
from prism_train.internal import Decoder


@torch.no_grad()
def soup(policies: Sequence[Policy], shares: Sequence[float]) -> Policy:
    """Rewarded Soups (Ramé et al., arXiv 2306.04488): θ = Σₖ wₖθₖ, written over the first policy.

    Any LoRA is merged first, so that it is the models that are averaged and not their factors.
    """
    for weights in zip(*(policy.model.parameters() for policy in policies), strict=True):
        mean = torch.stack([share * weight.float() for share, weight in zip(shares, weights, strict=True)]).sum(0)
        weights[0].data = round_unbiased(mean, weights[0].dtype)
    return policies[0]


class Ensemble(Decoder):
    """MOD (Shi et al., arXiv 2406.18853) for the usual KL: each token is drawn from π ∝ Πₖ πₖ^wₖ."""

    def __init__(self, policies: Sequence[Policy], shares: Sequence[float], max_batch_size: int) -> None:
        super().__init__(policies[0], max_batch_size)
        self._policies, self._shares = policies, shares

    def new_engine(self, **sizes: Any) -> Engine:
        # Their caches must be of one size to stay in step, and by default each would take half of what is left.
        device = self.policy.model.device
        budget = free_gb(device) / (2 * len(self._policies)) if device.type == "cuda" else None
        engines = [Engine(policy, kv_budget_gb=budget, **sizes) for policy in self._policies]
        first = engines[0]
        first.runner = _Together([engine.runner for engine in engines], self._shares)
        first.reset()
        return first


class _Together:
    """Every model reads the same tokens, into a cache of its own."""

    def __init__(self, runners: Sequence[Runner], shares: Sequence[float]) -> None:
        self._runners, self._shares = runners, shares
        self.clear()

    def logits(self, work: Work) -> Logits | None:
        parts = [logits.mixture for runner in self._runners if (logits := runner.logits(work))]
        if not parts:
            return None
        return Logits(torch.stack([share * own for share, own in zip(self._shares, parts, strict=True)]).sum(0), {})

    def clear(self) -> None:
        for runner in self._runners:
            runner.clear()
        self.cache: Cache = _Caches([runner.cache for runner in self._runners])

    def refresh(self, policy: Any) -> None:
        raise TypeError("an ensemble has no single policy to refresh")

    def warm_up(self) -> None:
        for runner in self._runners:
            runner.warm_up()


class _Caches:
    def __init__(self, caches: Sequence[Cache]) -> None:
        self._caches = caches

    def next_feed(self, row: Row, feeds: Sequence[Feed]) -> Feed | None:
        (feed,) = {cache.next_feed(row, feeds) for cache in self._caches}
        return feed

    def release(self, row: Row) -> None:
        for cache in self._caches:
            cache.release(row)

    def forget(self) -> None:
        for cache in self._caches:
            cache.forget()
