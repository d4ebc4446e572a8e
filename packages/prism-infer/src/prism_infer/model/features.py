"""What decoding and training read from a loaded model.

A model's features are what its branches are mixed in: the last hidden state if it folds, and otherwise its logits.
"""

from torch import Tensor
from transformers import PreTrainedModel

from prism_infer.model.attention import IMPLEMENTATION, Layout


def folds(model: PreTrainedModel) -> bool:
    """Whether branches can share a row and one projection. Other models get a plain row per branch."""
    return bool(model.config._attn_implementation == IMPLEMENTATION)


def pads(model: PreTrainedModel) -> bool:
    """Whether plain rows of different lengths can share a batch. A recurrent state would read the padding."""
    return getattr(model, "prism_path", None) == "padded rows"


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
    """Layers, key heads and head size: exact if the model folds, and otherwise an estimate."""
    if folds(model):
        return model.prism_kv_shape
    config = {name: size for name, size in model.config.get_text_config().to_dict().items() if isinstance(size, int)}
    width, heads = model.get_input_embeddings().weight.shape[1], config.get("num_attention_heads") or 1
    layers = getattr(model.config.get_text_config(), "num_hidden_layers", 1)
    return layers, config.get("num_key_value_heads") or heads, config.get("head_dim") or width // heads
