"""A blend's low-rank changes as one standard PEFT adapter."""

import dataclasses
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from peft import LoraConfig

from prism_infer.model.blend import Factors
from prism_infer.model.lora import Adapter

_PREFIX, _DOWN, _UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"


def layers_of(adapter: Adapter) -> dict[str, Factors]:
    """By the layer's name, and without the adapter's scaling."""
    tensors = adapter.tensors
    keys = [key.removesuffix(_DOWN) for key in tensors if key.endswith(_DOWN)]
    return {key.removeprefix(_PREFIX): Factors(tensors[key + _DOWN], tensors[key + _UP]) for key in keys}


def joined(shared: Adapter | None, changes: Mapping[str, Factors]) -> Adapter | None:
    """The adapter that does both, by setting their factors side by side. None if there is nothing to do."""
    added = max((len(factors.down) for factors in changes.values()), default=0)
    if not added:
        return shared
    if shared is None:
        config = LoraConfig(r=added, lora_alpha=added, target_modules=list(changes), task_type="CAUSAL_LM")
        return _adapter(config, changes)
    config, layers = shared.config, layers_of(shared)
    assert changes.keys() <= layers.keys(), "a reward has an adapter only where the shared one is"
    scaling, rank = config.lora_alpha / config.r, config.r + added
    for name, (down, up) in layers.items():
        if name in changes:
            layers[name] = Factors(
                torch.cat([down, changes[name].down]), torch.cat([up, changes[name].up / scaling], 1)
            )
        elif len(down) == config.r:  # some engines read only one rank for all layers
            layers[name] = Factors(F.pad(down, (0, 0, 0, added)), F.pad(up, (0, added)))
    # Stacked experts keep their factors, and so their rank. Of two patterns that match, the first counts.
    experts = [f"experts.{name.rpartition('.')[2]}" for name in config.target_parameters or ()]
    wider = dataclasses.replace(
        config,
        r=rank,
        lora_alpha=int(scaling * rank) if (scaling * rank).is_integer() else scaling * rank,
        rank_pattern=config.rank_pattern | dict.fromkeys(experts, config.r),
        alpha_pattern=config.alpha_pattern | dict.fromkeys(experts, config.lora_alpha),
    )
    return _adapter(wider, layers)


def _adapter(config: LoraConfig, layers: Mapping[str, Factors]) -> Adapter:
    tensors = {
        f"{_PREFIX}{name}{suffix}": factor.contiguous()
        for name, factors in layers.items()
        for suffix, factor in zip((_DOWN, _UP), factors, strict=True)
    }
    return Adapter(config, tensors)
