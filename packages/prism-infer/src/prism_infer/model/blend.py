"""The rewards' adapters of a blend policy, applied in one pass at scales that differ from token to token.

An adapted layer gives  x·Wᵀ + s·Σₖ cₖ·x·Aₖᵀ·Bₖᵀ,  where the scales c = w − w⁰ are the weights less the default ones.
With the rewards' A stacked and their B side by side, that is two small products, whatever the batch mixes.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from prism_infer.errors import PrismError
from prism_infer.model.loading import copy_model

BLEND_WEIGHTS = "blend.safetensors"
SCALE = 2.0  # s; saved policies depend on it

Scales = tuple[float, ...]  # one per reward, or none if the policy is no blend


class Factors(NamedTuple):
    """A low-rank change of a layer, B·A."""

    down: Tensor  # A, [rank,in]
    up: Tensor  # B, [out,rank]


@dataclass(frozen=True, eq=False)
class RewardAdapters:
    """By the layer's name, float32 factors in which reward k has the kth of `count` equal parts of the rank."""

    layers: dict[str, Factors]
    count: int

    def __post_init__(self) -> None:
        if not self.layers:
            raise PrismError("blend needs linear layers that every token passes; check lora_target_modules")

    @classmethod
    def untrained(
        cls, model: PreTrainedModel, names: Iterable[str], count: int, rank: int, seed: int
    ) -> "RewardAdapters":
        """Started as PEFT starts a LoRA, on those of the named layers that can take scales."""
        generator, layers = torch.Generator().manual_seed(seed), {}
        for name in _reading_every_token(model, names):
            outputs, inputs = _sizes(model.get_submodule(name))
            down = torch.empty(count * rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
            layers[name] = Factors(down, torch.zeros(outputs, count * rank))
        return cls(layers, count)

    @classmethod
    def load(cls, folder: Path, count: int) -> "RewardAdapters":
        tensors = load_file(folder / BLEND_WEIGHTS)
        names = sorted({key.rpartition(".")[0] for key in tensors})
        return cls({name: Factors(tensors[f"{name}.down"], tensors[f"{name}.up"]) for name in names}, count)

    def save(self, folder: Path) -> None:
        parts = {f"{name}.{part}": x for name, pair in self.layers.items() for part, x in pair._asdict().items()}
        save_file({key: x.cpu().contiguous() for key, x in parts.items()}, folder / BLEND_WEIGHTS)

    @property
    def rank(self) -> int:
        """Of one reward."""
        return len(next(iter(self.layers.values())).down) // self.count

    def check_fits(self, model: PreTrainedModel) -> None:
        total = self.count * self.rank
        for name, (down, up) in self.layers.items():
            outputs, inputs = _sizes(model.get_submodule(name))
            if (down.shape, up.shape) != ((total, inputs), (outputs, total)) or not (down.sum() + up.sum()).isfinite():
                raise ValueError(f"{name} must have finite factors that fit the model and {self.count} rewards")

    def at(self, scales: Scales) -> dict[str, Factors]:
        """Each layer's whole change at `scales`. Rewards of scale 0 are left out."""
        gate = SCALE * torch.tensor(scales).repeat_interleave(self.rank)
        used = gate != 0
        return {name: Factors(down[used], (up * gate)[:, used]) for name, (down, up) in self.layers.items()}


def gate_of(scales: Tensor, rank: int, dtype: torch.dtype) -> Tensor:
    """The factor of each of the adapters' hidden units. [tokens,N] -> [tokens,N·rank]."""
    return (SCALE * scales).to(dtype)[:, :, None].expand(-1, -1, rank).flatten(1)


def add_change(output: Tensor, inputs: Tensor, gate: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """A layer's output [tokens,out], with the rewards' adapters."""
    return torch.addmm(output, F.linear(inputs, down) * gate, up.T)


class _Change(nn.Module):
    """A module of its own, so that ZeRO-3 gathers its factors when it is called."""

    def __init__(self, factors: Factors) -> None:
        super().__init__()
        self.down, self.up = (nn.Parameter(factor.clone(), requires_grad=False) for factor in factors)

    def forward(self, inputs: Tensor, output: Tensor, gate: Tensor) -> Tensor:
        return add_change(output.flatten(0, -2), inputs.flatten(0, -2), gate, self.down, self.up).view_as(output)


class Blender(nn.Module):
    """Hooks `adapters` into `model` for good. They act at the scales of the latest `set_scales`."""

    def __init__(self, model: PreTrainedModel, adapters: RewardAdapters) -> None:
        super().__init__()
        self.names, self._count, self._rank = list(adapters.layers), adapters.count, adapters.rank
        self.changes = nn.ModuleList(map(_Change, adapters.layers.values())).to(model.device)
        self._gate: Tensor | None = None
        for name, change in zip(self.names, self.changes, strict=True):
            model.get_submodule(name).register_forward_hook(partial(self._add, change))
        vars(model)["prism_blender"] = self  # not as a submodule, or it would be saved with the model

    def _add(self, change: nn.Module, _layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output if self._gate is None else change(inputs[0], output, self._gate)

    def adapters(self) -> RewardAdapters:
        """A copy of the factors as they are now."""
        pairs = [[p.detach().to(torch.float32, copy=True) for p in change.parameters()] for change in self.changes]
        return RewardAdapters({name: Factors(*pair) for name, pair in zip(self.names, pairs, strict=True)}, self._count)


def set_scales(model: PreTrainedModel, scales: Tensor | None) -> None:
    """For the next pass, and its backward pass. `scales` is [tokens,N], row after row; None is the default weights."""
    if blender := vars(model).get("prism_blender"):
        blender._gate = None if scales is None else gate_of(scales, blender._rank, model.dtype)


def scales_tensor(scales: list[Scales], device: torch.device) -> Tensor | None:
    """[rows,N], or None if the policy is no blend."""
    return torch.tensor(scales, device=device) if scales[0] else None


def with_adapters(model: PreTrainedModel, adapters: RewardAdapters | None) -> PreTrainedModel:
    """For decoding: a model that takes scales, and shares its weights with `model`, which stays plain."""
    if adapters is None:
        return model
    model = copy_model(model, lambda data: data)
    blender = Blender(model, adapters)
    for name, change in zip(blender.names, blender.changes, strict=True):
        change.to(model.get_parameter(f"{name}.weight").dtype)
    return model


def _sizes(layer: Any) -> tuple[int, int]:
    """Outputs and inputs."""
    return tuple(layer.weight.T.shape if isinstance(layer, Conv1D) else layer.weight.shape)


@torch.no_grad()
def _reading_every_token(model: PreTrainedModel, names: Iterable[str]) -> list[str]:
    """The layers that get a text batch's tokens in order. That leaves out routed experts, and any vision part."""
    rows, length = 2, 5
    fits: dict[str, bool] = {}

    def note(name: str, _layer: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        in_order = bool(inputs) and inputs[0].shape[:-1] in ((rows, length), (rows * length,))
        fits[name] = fits.get(name, True) and in_order and isinstance(output, Tensor)

    candidates = [name for name in names if ".experts." not in name]
    hooks = [model.get_submodule(name).register_forward_hook(partial(note, name)) for name in candidates]
    try:
        token = len(model.get_input_embeddings().weight) // 2
        model(input_ids=torch.full((rows, length), token, device=model.device), use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    return [name for name in candidates if fits.get(name)]
