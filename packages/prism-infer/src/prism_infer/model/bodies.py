"""A folding model's layers, for decoding: through transformers' modules, or in fewer and larger operations."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from prism_infer.model.attention import Layout, Scoring
from prism_infer.model.blend import Factors, RewardAdapters, add_change, gate_of, set_scales, with_adapters
from prism_infer.model.features import hidden_states
from prism_infer.model.positions import attention_windows
from prism_infer.model.products import prepacked, product

LEAN_MODELS = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")


class Body(Protocol):
    adapter_tensors: list[Tensor]  # its own copies of a blend's adapters

    def __call__(self, embeddings: Tensor, positions: Tensor, scales: Tensor | None, layout: Layout) -> Tensor:
        """The last hidden states, [tokens,D]. `scales` is [tokens,N], or None at the default weights."""


class ModuleBody:
    def __init__(self, model: PreTrainedModel, adapters: RewardAdapters | None) -> None:
        self._model = with_adapters(prepacked(model), adapters)
        self.adapter_tensors = [p.data for p in self._model.prism_blender.parameters()] if adapters else []

    def __call__(self, embeddings: Tensor, positions: Tensor, scales: Tensor | None, layout: Layout) -> Tensor:
        set_scales(self._model, scales)
        return hidden_states(self._model, embeddings, positions, layout)


def may_be_lean(model: PreTrainedModel) -> bool:
    return type(model).__name__ in LEAN_MODELS and model.config.hidden_act == "silu"


class _Joined:
    """Linear layers that read the same input, and any adapters of theirs, as one product."""

    def __init__(self, model: PreTrainedModel, names: Sequence[str], adapters: RewardAdapters | None) -> None:
        layers: list[Any] = [model.get_submodule(name) for name in names]
        bias = None if layers[0].bias is None else _side_by_side([layer.bias for layer in layers])
        self._product = product(_side_by_side([layer.weight for layer in layers]), bias)
        self.factors, self._adapted = None, 0
        if adapters and (own := [adapters.layers[name] for name in names if name in adapters.layers]):
            ups = [
                adapters.layers[name].up if name in adapters.layers else own[0].up.new_zeros(layer.out_features, 0)
                for name, layer in zip(names, layers, strict=True)
            ]
            down, up = torch.cat([factors.down for factors in own]), torch.block_diag(*ups)
            self.factors, self._adapted = Factors(down.to(layers[0].weight), up.to(layers[0].weight)), len(own)

    def __call__(self, inputs: Tensor, gates: Sequence[Tensor]) -> Tensor:
        """`gates` has the gate once, twice and three times over; it is empty if the adapters are off."""
        output = self._product(inputs)
        return add_change(output, inputs, gates[self._adapted - 1], *self.factors) if gates and self.factors else output


class _LeanLayer:
    def __init__(self, model: PreTrainedModel, index: int, window: int | None, adapters: RewardAdapters | None) -> None:
        def joined(part: str, *names: str) -> _Joined:
            return _Joined(model, [f"model.layers.{index}.{part}.{name}_proj" for name in names], adapters)

        layer, config = model.model.layers[index], model.config
        self.index, self.scoring, self.eps = index, Scoring(layer.self_attn.scaling, window), config.rms_norm_eps
        self.heads = [config.num_attention_heads, config.num_key_value_heads]
        self.norms = [layer.input_layernorm.weight, layer.post_attention_layernorm.weight]
        self.head_norms = [norm.weight for name, norm in layer.self_attn.named_children() if name.endswith("_norm")]
        self.qkv, self.out = joined("self_attn", "q", "k", "v"), joined("self_attn", "o")
        self.gate_up, self.down = joined("mlp", "gate", "up"), joined("mlp", "down")

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, gates: Sequence[Tensor], layout: Layout) -> Tensor:
        size, (query_heads, key_heads) = cos.shape[-1], self.heads
        heads = self.qkv(self._norm(hidden, self.norms[0]), gates).view(hidden.shape[0], -1, size)
        turning, value = heads.split_with_sizes([query_heads + key_heads, key_heads], 1)
        if self.head_norms:
            turning = torch.cat(list(map(self._norm, turning.split_with_sizes(self.heads, 1), self.head_norms)), 1)
        query, key = (turning * cos).addcmul_(turning.roll(size // 2, -1), sin).split_with_sizes(self.heads, 1)
        attended = layout.attend(self.index, query, key, value, self.scoring)
        hidden = self.out(attended.flatten(1), gates).add_(hidden)
        gate, up = self.gate_up(self._norm(hidden, self.norms[1]), gates).chunk(2, 1)
        return self.down(F.silu(gate).mul_(up), gates).add_(hidden)

    def _norm(self, values: Tensor, weight: Tensor) -> Tensor:
        return torch.rms_norm(values, weight.shape, weight, self.eps)


class LeanBody:
    """Llama's layers, which Qwen and Mistral share. On a GPU it reads the model's own memory."""

    def __init__(self, model: PreTrainedModel, adapters: RewardAdapters | None) -> None:
        windows = attention_windows(model.config) or []
        self._layers = [_LeanLayer(model, index, window, adapters) for index, window in enumerate(windows)]
        self._rotary, self._norm, self._rank = (
            model.model.rotary_emb,
            model.model.norm,
            adapters.rank if adapters else 0,
        )
        parts = [part for layer in self._layers for part in (layer.qkv, layer.out, layer.gate_up, layer.down)]
        self.adapter_tensors = [factor for part in parts for factor in part.factors or ()]

    @torch.inference_mode()
    def __call__(self, embeddings: Tensor, positions: Tensor, scales: Tensor | None, layout: Layout) -> Tensor:
        hidden, gates = embeddings, []
        if scales is not None:
            gate = gate_of(scales, self._rank, hidden.dtype)
            gates = [gate, gate.repeat(1, 2), gate.repeat(1, 3)]
        cos, sin = (part.transpose(0, 1) for part in self._rotary(hidden, positions[None]))
        sin[..., : sin.shape[-1] // 2].neg_()  # so that rotating a head is rolling it by half
        for layer in self._layers:
            hidden = layer(hidden, cos, sin, gates, layout)
        return self._norm(hidden)


def _side_by_side(parameters: Sequence[nn.Parameter]) -> Tensor:
    """Their concatenation. They become views of it, so that it takes no more memory and a change to them reaches it."""
    first, sizes = parameters[0].data, [len(parameter) for parameter in parameters]
    if all(_follows(earlier, later) for earlier, later in pairwise(parameters)) and first.is_contiguous():
        return first.as_strided((sum(sizes), *first.shape[1:]), first.stride())
    joined = torch.cat([parameter.data for parameter in parameters])
    for parameter, part in zip(parameters, joined.split(sizes), strict=True):
        parameter.data = part
    return joined


def _follows(earlier: Tensor, later: Tensor) -> bool:
    same_memory = earlier.untyped_storage() is later.untyped_storage() and later.is_contiguous()
    return same_memory and later.storage_offset() == earlier.storage_offset() + earlier.numel()
