"""Faster bfloat16 decoding on a CPU, where a small matrix product mostly spends its time rearranging the weight."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from prism_infer.model.loading import copy_model


class _Prepacked(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias  # some models read them
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 32)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self.bias, "none", [], "")


def prepacked(model: PreTrainedModel) -> PreTrainedModel:
    """A copy whose linear weights are rearranged once, or the model itself where that gains nothing."""
    if (model.device.type, model.dtype) != ("cpu", torch.bfloat16) or not torch.cpu._is_avx512_bf16_supported():
        return model
    model = copy_model(model, lambda data: data)
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear:
            model.set_submodule(name, _Prepacked(module))
    return model
