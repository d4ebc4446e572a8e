"""Folding LoRA into plain weights, so that decoding pays nothing for it."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer, ParamWrapper
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from prism_infer.errors import PrismError

ADAPTER_WEIGHTS = "adapter_model.safetensors"


def round_unbiased(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast to `dtype`, dithering a float32 matrix on its way to bfloat16.

    A trained change is often under half a bfloat16 step, and rounding to nearest would erase it. The dither is a
    fixed pattern: the result is repeatable, and a value that bfloat16 holds exactly is unchanged.
    """
    if (weight.dtype, dtype) != (torch.float32, torch.bfloat16) or weight.ndim < 2:
        return weight.to(dtype)
    if weight.ndim > 2:
        return round_unbiased(weight.flatten(0, -2), dtype).view(weight.shape)
    noise = torch.randint(1 << 16, (sum(weight.shape),), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    rows, columns = noise.to(weight.device).split(list(weight.shape))
    return (
        (rows[:, None] ^ columns).add_(weight.view(torch.int32)).bitwise_and_(-(1 << 16)).view(weight.dtype).to(dtype)
    )


def base_weight(layer: LoraLayer) -> Tensor:
    """The W that a layer adapts: a linear layer's weight, or a bare parameter such as a stack of experts."""
    return layer.get_param() if isinstance(layer, ParamWrapper) else layer.get_base_layer().weight


@torch.no_grad()
def merged_weight(layer: LoraLayer, dtype: torch.dtype) -> Tensor:
    """W + scale·B·A, summed in float32."""
    if isinstance(layer, ParamWrapper):
        return round_unbiased(base_weight(layer).float() + layer.get_delta_weight("default"), dtype)
    left, right = layer.lora_B["default"].weight.float(), layer.lora_A["default"].weight.float()
    if layer.fan_in_fan_out:
        left, right = right.T, left.T
    weight = base_weight(layer).to(torch.float32, copy=True)
    return round_unbiased(weight.addmm_(left, right, alpha=layer.scaling["default"]), dtype)


@dataclass(frozen=True)
class Adapter:
    """A standard PEFT adapter, kept beside the merged model so that a policy can be saved small."""

    config: LoraConfig
    tensors: dict[str, Tensor]

    @classmethod
    def load(cls, folder: Path) -> "Adapter":
        return cls(LoraConfig.from_pretrained(str(folder)), load_file(folder / ADAPTER_WEIGHTS))

    def save(self, folder: Path) -> None:
        self.config.save_pretrained(str(folder))
        save_file(self.tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})

    def merge_into(self, model: PreTrainedModel) -> PreTrainedModel:
        with torch.random.fork_rng(devices=[]):
            adapted = get_peft_model(model, dataclasses.replace(self.config))
        if odd := get_peft_model_state_dict(adapted, save_embedding_layers=False).keys() ^ self.tensors.keys():
            raise PrismError(f"{ADAPTER_WEIGHTS} does not fit the base model: see {min(odd)}")
        set_peft_model_state_dict(adapted, dict(self.tensors))
        for layer in adapted.modules():
            if isinstance(layer, LoraLayer):
                base_weight(layer).data = merged_weight(layer, base_weight(layer).dtype)
        return adapted.unload()
