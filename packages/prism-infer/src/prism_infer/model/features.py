"""What decoding and training read from a loaded model.

A model's features are its last hidden states, if we know how its head turns them into logits, and otherwise its logits.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from prism_infer.model.attention import IMPLEMENTATION, Layout


class HeadForm(NamedTuple):
    """logits = cap·tanh(scale·head(h) / cap). Without a cap they are affine in h, so branches can be mixed in h."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def stated_by(cls, config: PreTrainedConfig) -> "HeadForm":
        fields = config.get_text_config().to_dict()
        factor = (fields.get("logit_scale") or 1) * (fields.get("lm_head_multiplier") or 1)
        return cls(factor / (fields.get("logits_scaling") or 1), fields.get("final_logit_softcapping"))

    def logits(self, projected: Tensor) -> Tensor:
        """In float32, from the output of the head's linear layer."""
        scaled = projected.float() if self.scale == 1 else projected.float() * self.scale
        return self.cap * torch.tanh(scaled / self.cap) if self.cap else scaled


def head_form(model: PreTrainedModel) -> HeadForm | None:
    return vars(model).get("prism_head")


def folds(model: PreTrainedModel) -> bool:
    """Whether branches can share one pass and a prompt's keys. Other models get a plain row per branch."""
    return bool(model.config.get_text_config()._attn_implementation == IMPLEMENTATION)


def pads(model: PreTrainedModel) -> bool:
    """Whether plain rows of different lengths can share a batch. A recurrent state would read the padding."""
    return getattr(model, "prism_path", None) == "padded rows"


def hidden_states(model: PreTrainedModel, embeddings: Tensor, positions: Tensor, layout: Layout) -> Tensor:
    """Run a folding model's body on any tokens, with attention left to `layout`. [tokens,D] -> [tokens,D]."""
    multimodal = model.config.get_text_config() is not model.config
    return (model.get_decoder() if multimodal else model.base_model)(
        inputs_embeds=embeddings[None],
        position_ids=positions[None],
        attention_mask=embeddings.new_zeros(1, 1, 1, 1),  # any 4D mask stops transformers from building one
        use_cache=False,
        prism_layout=layout,
    ).last_hidden_state[0]


def project(model: PreTrainedModel, features: Tensor) -> Tensor:
    """Float32 logits from features."""
    if (form := head_form(model)) is None:
        return features.float()
    head = model.get_output_embeddings()
    return form.logits(head(features.to(head.weight.dtype)))


def kv_shape(model: PreTrainedModel) -> tuple[int, int, int]:
    """Layers, key heads and head size: exact if the model folds, and otherwise an estimate."""
    if folds(model):
        return model.prism_kv_shape
    config = {name: size for name, size in model.config.get_text_config().to_dict().items() if isinstance(size, int)}
    width, heads = model.get_input_embeddings().weight.shape[1], config.get("num_attention_heads") or 1
    layers = getattr(model.config.get_text_config(), "num_hidden_layers", 1)
    return layers, config.get("num_key_value_heads") or heads, config.get("head_dim") or width // heads
