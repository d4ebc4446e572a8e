"""What a new run keeps of the policy that it starts from: each reward's branch or adapter, by its name."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from prism_infer import Policy, PolicyConfig, PrismError
from prism_infer.internal import Factors, RewardAdapters, joined
from prism_train.algorithms.algorithm import Algorithm
from prism_train.settings.config import TrainConfig

logger = logging.getLogger("prism")


def prefix_length(earlier: PolicyConfig | None, config: TrainConfig) -> int | None:
    """As configured, or else as the branches that are kept have it."""
    return config.prefix_length or (earlier.prefix_length if earlier and len(earlier.branches) > 1 else None)


def check_heir(earlier: PolicyConfig, algorithm: Algorithm, config: TrainConfig) -> None:
    """Refuse what would silently lose the policy's steering."""
    if len(earlier.branches) == 1:
        return
    kept = {branch for branch in algorithm.branches if branch.role != "negative"} & set(earlier.branches)
    if not kept or len(algorithm.branches) == 1:
        raise PrismError(
            "the starting policy's backbone is not that policy without its branches, and this run would keep none. "
            "Keep its method and its rewards' names, or start from what prism-train distill makes of it"
        )
    wanted = (bool(earlier.inserted_ids), earlier.prefix_length)
    if (config.insert_prefix, prefix_length(earlier, config)) != wanted:
        raise PrismError("the starting policy's branches need insert_prefix: {} and prefix_length: {}".format(*wanted))


def inherit(policy: Policy, earlier: Policy) -> None:
    """`policy` is untrained, around the model of `earlier`. A new reward's branch or adapter changes nothing."""
    if len(earlier.config.branches) > 1 and earlier.offsets.shape[1:] == policy.offsets.shape[1:]:
        for branch, offsets in zip(earlier.config.branches, earlier.scaled_offsets, strict=True):
            if branch in policy.config.branches:
                policy.offsets[policy.config.branches.index(branch)] = offsets / policy.config.prefix_scale
    if earlier.reward_adapters and policy.config.blended:
        policy.reward_adapters = _carried_adapters(policy, earlier.config, earlier.reward_adapters)
    if dropped := [name for name in earlier.config.mixed if name not in (*policy.config.mixed, "shared")]:
        logger.warning("This run cannot be steered by what the starting policy had for: %s", ", ".join(dropped))


def _carried_adapters(policy: Policy, earlier: PolicyConfig, adapters: RewardAdapters) -> RewardAdapters:
    """The model is that of the default weights, so it first moves to the new ones. Each weighting stays as it was."""
    old, new = earlier.default_shares, policy.config.default_shares
    if move := joined(None, adapters.at(tuple(new.get(name, 0.0) - share for name, share in old.items()))):
        move.merge_into(policy.model.cpu()).to(policy.offsets.device)
    places = [earlier.blended.index(name) if name in old else None for name in policy.config.blended]
    layers = {
        name: Factors(_reordered(down, places, adapters.count, 0), _reordered(up, places, adapters.count, 1))
        for name, (down, up) in adapters.layers.items()
    }
    return RewardAdapters(layers, len(places))


def _reordered(factor: Tensor, places: Sequence[int | None], count: int, axis: int) -> Tensor:
    parts = factor.chunk(count, axis)
    return torch.cat([torch.zeros_like(parts[0]) if place is None else parts[place] for place in places], axis)
