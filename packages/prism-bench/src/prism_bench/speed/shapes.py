"""Models to time: real ones, or random weights of a real shape, which need no network."""

import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast, Qwen2Config

from prism_bench.speed.sizes import SHAPES
from prism_infer.internal import load_model

READABLE_IDS = 500


def model_to_time(
    name: str, dtype: torch.dtype, device: torch.device
) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    """The model, and a tokenizer that reads `<5><9>` as ids 5 and 9.

    The last id is the only end-of-sequence token, so that completions all but always run to their limit.
    """
    if name in SHAPES:
        fields = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
        config = Qwen2Config(**dict(zip((*fields, "vocab_size"), SHAPES[name], strict=True)), tie_word_embeddings=True)
        torch.manual_seed(0)
        with device:
            model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    else:
        model = load_model(name, dtype=dtype).to(device)
    size = model.config.vocab_size
    for settings in (model.config, model.generation_config):
        settings.eos_token_id = settings.pad_token_id = size - 1
    # Added tokens, because transformers rebuilds the rest of a saved tokenizer to suit the model's type.
    backend = Tokenizer(models.BPE({f"<{i}>": i for i in range(size)}, []))
    backend.add_tokens([f"<{i}>" for i in range(min(size, READABLE_IDS))])
    last = f"<{size - 1}>"
    return model, PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=last, pad_token=last)


def random_prompts(count: int, length: int, vocabulary: int) -> torch.Tensor:
    return torch.randint(3, vocabulary - 1, (count, length), generator=torch.Generator().manual_seed(0))
