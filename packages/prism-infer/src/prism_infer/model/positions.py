"""What a model's config says about long inputs, which a short check of its forward pass cannot show."""

from typing import Any

from transformers import PreTrainedConfig

_OTHER_LIMITS = ("sliding_window_size", "attention_chunk_size", "keep_window_size")


def _ropes(config: PreTrainedConfig, kind: str) -> list[dict[str, Any]]:
    """Its rotary settings of that kind. Some models have a set for each type of layer."""
    given = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return [rope for rope in (given, *given.values()) if isinstance(rope, dict) and rope.get("rope_type") == kind]


def context_length(config: PreTrainedConfig) -> int | None:
    """YaRN extends it, whether or not `max_position_embeddings` was raised to say so."""
    text = config.get_text_config()
    stated = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    if not stated or stated < 0:
        return None
    stretched = [
        int(rope.get("original_max_position_embeddings", stated) * (rope.get("factor") or 1))
        for rope in _ropes(config, "yarn")
    ]
    return max([int(stated), *stretched])


def rope_switch(config: PreTrainedConfig) -> int | None:
    """LongRoPE gives a whole batch other frequencies once its longest row has more tokens than this."""
    return next((rope["original_max_position_embeddings"] for rope in _ropes(config, "longrope")), None)


def attention_windows(config: PreTrainedConfig) -> list[int | None] | None:
    """How many positions each layer sees, with None for all. None if any layer does more than that to long inputs."""
    text, context = config.get_text_config(), context_length(config)
    limits = [size for name in _OTHER_LIMITS if (size := getattr(text, name, None))]
    window, kinds = getattr(text, "sliding_window", None) or None, getattr(text, "layer_types", None)
    if rope_switch(config) or getattr(text, "index_topk", None):
        return None
    if not kinds:
        return [window] * text.num_hidden_layers if all(context and size >= context for size in limits) else None
    known = {"full_attention": None, "sliding_attention": window}
    return [known[kind] for kind in kinds] if set(kinds) <= known.keys() else None
