"""Making a model trainable, and reading a plain copy of it back out."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from prism_infer import Policy, PrismError
from prism_infer.internal import (
    Adapter,
    Blender,
    Factors,
    RewardAdapters,
    base_weight,
    blame,
    copy_model,
    derive_seed,
    merged_weight,
    round_unbiased,
)
from prism_train.learner.backends import trainable
from prism_train.settings.config import TrainConfig

_MAMBA_TYPES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")

Gathered = Callable[[Iterable[Tensor]], AbstractContextManager[Any]]


def linear_layers(model: PreTrainedModel) -> list[str]:
    """All but the head, and any that PEFT refuses. Its own "all-linear" would also take every stacked expert."""
    refused = (".out_proj",) if model.config.model_type in _MAMBA_TYPES else ()
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
        and not name.endswith(refused)
    ]


def _reward_adapters(model: PreTrainedModel, config: TrainConfig, count: int) -> RewardAdapters:
    targets = tuple(f".{target}" for target in config.lora_target_modules or ())
    names = [name for name in linear_layers(model) if not targets or f".{name}".endswith(targets)]
    return RewardAdapters.untrained(model, names, count, config.blend_rank, derive_seed(config.seed, "blend"))


def _going_on(untrained: RewardAdapters, earlier: RewardAdapters) -> RewardAdapters:
    """`earlier` is all zeros for a new reward, which could learn nothing from there."""
    if untrained.rank != earlier.rank or not earlier.layers.keys() <= untrained.layers.keys():
        raise PrismError(f"the starting policy's adapters need blend_rank: {earlier.rank}, and its lora_target_modules")
    kept = {
        name: Factors(torch.where(down.any(1, keepdim=True), down, untrained.layers[name].down), up)
        for name, (down, up) in earlier.layers.items()
    }
    return RewardAdapters(untrained.layers | kept, untrained.count)


def _checkpointed(switch: SimpleNamespace, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    if switch.on and torch.is_grad_enabled():
        return checkpoint(forward, *inputs, use_reentrant=False, **options)
    return forward(*inputs, **options)


class Backbone:
    """The model stays in eval mode, which turns off every kind of dropout. `with_dropout` turns on LoRA's alone.

    Args:
        policy: if it is a blend, `blender` holds its rewards' adapters, which go on from any that it has.
    """

    def __init__(self, policy: Policy, config: TrainConfig, device: torch.device) -> None:
        model, blended = policy.model, len(policy.config.blended)
        self.model, self._dtype = model, model.dtype
        self._plain = copy_model(model, lambda data: data.new_empty(0)).to(device)
        self._pairs = list(zip(self._plain.parameters(), model.parameters(), strict=True))
        adapters = _reward_adapters(model, config, blended) if blended else None
        self._peft = self._add_lora(config) if config.lora_rank else None
        if not config.lora_rank:
            for parameter in model.parameters():
                parameter.data = parameter.data.float()
            model.requires_grad_(True)
        if adapters and self._peft:  # PEFT may have read a name as that of stacked experts
            layers = adapters.layers.items()
            adapted = {name: factors for name, factors in layers if isinstance(model.get_submodule(name), LoraLayer)}
            adapters = RewardAdapters(adapted, blended)
        if adapters and policy.reward_adapters:
            adapters = _going_on(adapters, policy.reward_adapters)
        self.blender = Blender(model, adapters).requires_grad_() if adapters else None
        self._lora = {id(base_weight(m)): m for m in model.modules() if isinstance(m, LoraLayer)}
        for layer in self._lora.values():
            layer.cast_input_dtype_enabled = False  # autocast would only cast it back
        self._switch = SimpleNamespace(on=False)  # apart from `self`, or the model would keep that alive
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = functools.partial(_checkpointed, self._switch, layer.forward)
        model.eval()

    def set_checkpointing(self, on: bool) -> None:
        self._switch.on = on

    def _add_lora(self, config: TrainConfig) -> Any:
        lora = LoraConfig(
            r=config.lora_rank,
            lora_alpha=config.lora_alpha or 2 * config.lora_rank,
            lora_dropout=config.lora_dropout,
            target_modules=config.lora_target_modules or linear_layers(self.model),
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in self.model.modules()),
            task_type="CAUSAL_LM",
        )
        with blame("cannot add LoRA; check lora_target_modules"), torch.random.fork_rng(devices=[]):
            torch.manual_seed(config.seed % 2**63)
            adapted = get_peft_model(self.model, lora)
        ends = (self.model.get_input_embeddings(), self.model.get_output_embeddings())
        if any(isinstance(module, LoraLayer) for module in ends):
            raise PrismError(
                "lora_target_modules cannot include the embeddings or the head; use lora_rank: 0 for those"
            )
        return adapted

    @contextmanager
    def with_dropout(self) -> Iterator[None]:
        """Hold it through the backward pass, in which checkpointed layers run again."""
        for layer in self._lora.values():
            layer.lora_dropout.train()
        try:
            yield
        finally:
            for layer in self._lora.values():
                layer.lora_dropout.eval()

    def plain(self, gathered: Gathered) -> PreTrainedModel:
        """The current weights as an ordinary model, whole on this rank, with LoRA merged.

        Decoding it makes no collective call, so ranks may finish at different times. It shares memory with the
        trained model wherever the two are equal. The rest is refreshed in place, since CUDA graphs read it.
        """
        for target, source in self._pairs:
            layer = self._lora.get(id(source))
            with gathered(layer.parameters() if layer else [source]):
                data = merged_weight(layer, self._dtype) if layer else round_unbiased(source.data, self._dtype)
                if not target.numel():
                    target.data = data.clone() if hasattr(source, "ds_id") and not layer else data
                elif target.data_ptr() != data.data_ptr():
                    target.data.copy_(data)
        return self._plain

    def adapter(self, gathered: Gathered) -> Adapter | None:
        if self._peft is None:
            return None
        parameters = trainable(self._peft)
        with gathered(parameters.values()):
            state = {name: p.detach().to("cpu", torch.float32, copy=True) for name, p in parameters.items()}
        tensors = get_peft_model_state_dict(self._peft, state_dict=state, save_embedding_layers=False)
        return Adapter(self._peft.peft_config["default"], tensors)

    def reward_adapters(self, gathered: Gathered) -> RewardAdapters | None:
        if self.blender is None:
            return None
        with gathered(self.blender.parameters()):
            return self.blender.adapters()
