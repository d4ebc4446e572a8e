"""A frozen linear layer in the form that multiplies a few rows fastest."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from prism_infer.model.loading import copy_model

Product = Callable[[Tensor], Tensor]  # [tokens,in] -> [tokens,out]

_FEW_TOKENS = 4


def _packs(weight: Tensor) -> bool:
    """Where a small product mostly spends its time rearranging the weight, which is better done once, in a copy."""
    return weight.is_cpu and weight.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()


def product(weight: Tensor, bias: Tensor | None) -> Product:
    if _packs(weight):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 32)
        return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")
    if weight.is_cpu and weight.dtype == torch.float32:
        return lambda inputs: _float32_product(inputs, weight, bias)
    return lambda inputs: F.linear(inputs, weight, bias)


def _float32_product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For one request's lanes, MKL is a sixth faster with the weight on the left."""
    if not 1 < inputs.shape[0] <= _FEW_TOKENS:
        return F.linear(inputs, weight, bias)
    output = torch.mm(weight, inputs.T).T.contiguous()
    return output if bias is None else output.add_(bias)


class _Prepacked(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias  # some models read them
        self._product = product(linear.weight, linear.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._product(inputs)


def prepacked(model: PreTrainedModel) -> PreTrainedModel:
    """A copy whose body's linear layers are `product`s, or the model itself where that gains nothing."""
    if not _packs(model.get_input_embeddings().weight):
        return model
    model = copy_model(model, lambda data: data)
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear and module is not model.get_output_embeddings():
            model.set_submodule(name, _Prepacked(module))
    return model
