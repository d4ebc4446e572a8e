"""What decoding and training read from a loaded model.

A model's features are what its branches are mixed in: the last hidden state if it folds, and otherwise its logits.
"""

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from prism_infer.model.attention import IMPLEMENTATION, Layout


def folds(model: PreTrainedModel) -> bool:
    """Whether branches can share a row and one projection. Other models get a plain row per branch."""
    return bool(model.config._attn_implementation == IMPLEMENTATION)


def context_length(config: PreTrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def hidden_states(model: PreTrainedModel, embeddings: Tensor, positions: Tensor, layout: Layout) -> Tensor:
    """Run a folding model's body, with attention left to `layout`. [rows,T,D] -> [rows,T,D]."""
    return model.base_model(
        inputs_embeds=embeddings,
        position_ids=positions,
        attention_mask=embeddings.new_zeros(1, 1, 1, 1),  # any 4D mask stops transformers from building one
        use_cache=False,
        prism_layout=layout,
    ).last_hidden_state


def project(model: PreTrainedModel, features: Tensor) -> Tensor:
    """Float32 logits from features: a folding model's hidden states, or any other model's logits."""
    return (model.get_output_embeddings()(features.to(model.dtype)) if folds(model) else features).float()


def kv_shape(model: PreTrainedModel) -> tuple[int, int, int]:
    """Layers, key heads and head size."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_hidden_layers, heads, size
