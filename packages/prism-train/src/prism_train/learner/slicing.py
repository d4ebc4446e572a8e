"""How many completions one forward pass takes, and whether its layers are checkpointed, from their memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from prism_infer import PolicyConfig
from prism_infer.internal import Group, folds, head_form
from prism_train.ranks.cluster import Cluster
from prism_train.settings.config import TrainConfig

CPU_ACTIVATION_GB = 4.0
GPU_ACTIVATION_SHARE = 0.2  # of its memory
_OVERHEAD = 1.4  # what a layer keeps for its backward pass, over the inputs and outputs of its matrices


def activation_gb(device: torch.device) -> float:
    if device.type == "cpu":
        return CPU_ACTIVATION_GB
    return GPU_ACTIVATION_SHARE * torch.cuda.get_device_properties(device).total_memory / 1e9


class Slices(NamedTuple):
    sizes: list[int]  # in completions
    checkpointed: bool


class _Cost(NamedTuple):
    """Tokens that go through the model for one completion."""

    group: int
    stem: int  # paid once for the group, in each slice that has any of it
    own: int


@dataclass(frozen=True)
class Slicer:
    """Every rank gets the same number of slices, and the same choice of checkpointing."""

    config: TrainConfig
    policy: PolicyConfig
    cluster: Cluster
    shares_stems: bool
    plain_tokens: float  # that fit in one pass
    checkpointed_tokens: float

    @classmethod
    def for_model(cls, model: PreTrainedModel, policy: PolicyConfig, config: TrainConfig, cluster: Cluster) -> "Slicer":
        """Call it before LoRA is added or ZeRO shards the model."""
        text, table = model.config.get_text_config(), model.get_input_embeddings().weight
        (vocabulary, width), layers = table.shape, getattr(text, "num_hidden_layers", 1)
        routed = getattr(text, "num_experts_per_tok", None) or 1
        matrices = [p for p in model.parameters() if p.ndim in (2, 3) and vocabulary not in p.shape]
        kept = _OVERHEAD * sum(sum(p.shape[-2:]) * (routed if p.ndim == 3 else 1) for p in matrices)
        at_the_head = 10 * (width if head_form(model) else vocabulary)
        checkpointed = layers * width + 3 * kept / layers  # each layer's input, and one layer's two passes
        values = 1e9 * activation_gb(cluster.device) / cluster.dtype.itemsize
        budgets = (values / (each + at_the_head) for each in (kept, min(kept, checkpointed)))
        return cls(config, policy, cluster, folds(model), *budgets)

    def __call__(self, groups: Sequence[Group]) -> Slices:
        costs, wanted = self._costs(groups), self.config.gradient_checkpointing
        if count := self.config.gradient_accumulation_steps:
            parts = _even(costs, count)
        else:
            # Splitting a group computes its stem again, which is only worth it while that is the lesser part.
            fits = all(cost.stem + max(cost.stem, cost.own) <= self.plain_tokens for cost in costs)
            plain = wanted is False or (wanted is None and fits)
            parts = _filled(costs, self.plain_tokens if plain else self.checkpointed_tokens)
        counts, over = zip(
            *self.cluster.gather((len(parts), max(map(_tokens, parts)) > self.plain_tokens)), strict=True
        )
        while len(parts) < max(counts):
            index = max(range(len(parts)), key=lambda at: len(parts[at]))
            parts[index : index + 1] = _even(parts[index], 2)
        return Slices([len(part) for part in parts], any(over) if wanted is None else wanted)

    def _costs(self, groups: Sequence[Group]) -> list[_Cost]:
        lanes, costs = len(self.policy.branches), []
        for number, group in enumerate(groups):
            prompt = len(group.prompt_ids) + len(self.policy.inserted_ids)
            stem = max(0, prompt - self.policy.prefix_length) if self.shares_stems else 0
            lengths = list(map(len, group.completions))
            padded = lengths if self.shares_stems else [max(lengths)] * len(lengths)
            costs += [_Cost(number, stem, lanes * (prompt - stem + length)) for length in padded]
        return costs


def _tokens(costs: Sequence[_Cost]) -> int:
    return sum(cost.own for cost in costs) + sum({cost.group: cost.stem for cost in costs}.values())


def _even(costs: Sequence[_Cost], count: int) -> list[list[_Cost]]:
    edges = [len(costs) * index // count for index in range(count + 1)]
    return [list(costs[start:end]) for start, end in pairwise(edges)]


def _filled(costs: Sequence[_Cost], budget: float) -> list[list[_Cost]]:
    """Whole groups while they fit. One that is too large is split, down to single completions."""
    parts: list[list[_Cost]] = []
    used = math.inf
    for _, members in groupby(costs, lambda cost: cost.group):
        group = list(members)
        if used + _tokens(group) > budget:
            used = math.inf
        for index, cost in enumerate(group):
            used += cost.own + (0 if index else cost.stem)
            if used > budget:
                parts.append([])
                used = cost.stem + cost.own
            parts[-1].append(cost)
    return parts
