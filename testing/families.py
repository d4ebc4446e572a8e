"""Tiny models of many of transformers' architectures."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tiny import SIZES, make_tokenizer

IDS = {"vocab_size": 259, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
HEAD = SIZES | {"head_dim": 8}
WINDOW = HEAD | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
PER_LAYER = WINDOW | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 259, "num_kv_shared_layers": 0}
LINEAR = HEAD | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
STATE = {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [1.0, 4.0, 16.0, 48.0],
}
EYES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
EYES |= {"image_size": 8, "patch_size": 4}

FAMILIES = {
    "dense": {
        "llama": SIZES,
        "qwen2": SIZES,
        "qwen3": HEAD,
        "gemma": HEAD,
        "phi": SIZES,
        "olmo2": SIZES,
        "smollm3": SIZES,
        "glm4": HEAD,
        "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
        "gpt_neox": SIZES,
        "opt": SIZES | {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.2},
        "granite": SIZES | {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
        "cohere": SIZES | {"logit_scale": 0.5},
        "falcon": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
        "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
        "phi3": SIZES | {"original_max_position_embeddings": 14, "rope_parameters": LONGROPE},
    },
    "mixture of experts": {
        "mixtral": SIZES | {"num_local_experts": 4},
        "qwen2_moe": SIZES | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
        "qwen3_moe": HEAD | EXPERTS | {"num_experts": 4},
        "olmoe": SIZES | {"num_experts": 4, "num_experts_per_tok": 2},
        "gpt_oss": WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
        "deepseek_v3": SIZES
        | EXPERTS
        | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
        | {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    },
    "sliding window": {
        "mistral": SIZES | {"sliding_window": 14},
        "gemma2": WINDOW | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5},
        "gemma3_text": WINDOW,
        "gemma3n_text": PER_LAYER | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0, 0.0]},
        "gemma4_text": PER_LAYER | {"global_head_dim": 8},
        "olmo3": WINDOW,
    },
    "hybrid": {
        "qwen3_next": LINEAR | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
        "lfm2": SIZES | {"layer_types": ["conv", "full_attention"]},
        "jamba": SIZES | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
        "bamba": SIZES | MAMBA | {"attn_layer_indices": [1]},
        "falcon_h1": HEAD | MAMBA | {"mamba_d_ssm": 64},
    },
    "recurrent": {
        "mamba": STATE,
        "mamba2": STATE | {"num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 8},
        "rwkv": {"hidden_size": 32, "num_hidden_layers": 2},
        "recurrent_gemma": SIZES | {"num_hidden_layers": 3, "lru_width": 32, "attention_window_size": 16},
    },
    "multimodal": {
        "gemma3": {"text_config": IDS | WINDOW, "vision_config": EYES, "mm_tokens_per_image": 4},
        "mistral3": {"text_config": IDS | HEAD | {"model_type": "mistral"}, "vision_config": EYES | {"head_dim": 8}},
        "qwen3_5": {
            "text_config": IDS | LINEAR,
            "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
            | {"out_hidden_size": 32, "num_position_embeddings": 4},
        },
    },
    "not causal": {"bert": SIZES},
}
CONFIGS = {kind: sizes for family in FAMILIES.values() for kind, sizes in family.items()}


def auto_class(kind):
    return AutoModelForImageTextToText if kind in FAMILIES["multimodal"] else AutoModelForCausalLM


def save_family(folder, kind, **overrides):
    torch.manual_seed(0)
    ids = {} if kind in FAMILIES["multimodal"] else IDS
    model = auto_class(kind).from_config(AutoConfig.for_model(kind, **ids | CONFIGS[kind] | overrides))
    for parameter in model.parameters():
        if not parameter.any():  # zeros would switch whole parts off
            parameter.data.normal_(std=0.2)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)
