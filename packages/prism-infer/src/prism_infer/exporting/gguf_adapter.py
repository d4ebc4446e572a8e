"""An adapter in llama.cpp's format."""

from pathlib import Path

import gguf
from torch import Tensor
from transformers import PreTrainedConfig

from prism_infer.errors import PrismError
from prism_infer.exporting.adapters import layers_of
from prism_infer.model.lora import Adapter

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}


def write_gguf(adapter: Adapter, model: PreTrainedConfig, path: Path) -> None:
    if (architecture := ARCHITECTURES.get(model.model_type)) is None:
        raise PrismError(
            f"--gguf knows {', '.join(ARCHITECTURES)}, and this model is {model.model_type}; "
            "leave it out, and convert the adapters with llama.cpp's convert_lora_to_gguf.py"
        )
    names = gguf.get_tensor_name_map(architecture, model.num_hidden_layers)
    heads = {"q_proj": model.num_attention_heads, "k_proj": model.num_key_value_heads}
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, adapter.config.lora_alpha)
    for layer, (down, up) in layers_of(adapter).items():
        if architecture == gguf.MODEL_ARCH.LLAMA and (count := heads.get(layer.rpartition(".")[2])):
            up = _interleaved(up, count)
        writer.add_tensor(f"{names.get_name(layer)}.weight.lora_a", down.numpy())
        writer.add_tensor(f"{names.get_name(layer)}.weight.lora_b", up.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _interleaved(rows: Tensor, heads: int) -> Tensor:
    """transformers rotates a head's first half with its second, and llama.cpp's Llama rotates neighbours."""
    return rows.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
