"""Building and pretraining the small transformer."""

import re
from pathlib import Path

import torch
from datasets import concatenate_datasets
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from prism_bench.miniature import tasks
from prism_train import TrainConfig, warm_start

_SPECIAL = ["<unk>", "<eos>", "<user>", "<end>", "<assistant>", "<begin>"]
_TEMPLATE = "{% for m in messages %}<user>{{ m.content }}<end>{% endfor %}<assistant><begin>"


def make_tokenizer() -> PreTrainedTokenizerFast:
    backend = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(_SPECIAL + tasks.PIECES)}, "<unk>"))
    longest_first = "|".join(map(re.escape, sorted(tasks.PIECES, key=len, reverse=True)))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(_SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", eos_token="<eos>", pad_token="<eos>", chat_template=_TEMPLATE
    )


def make_config(hidden_size: int, layers: int) -> LlamaConfig:
    tokenizer = make_tokenizer()
    return LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=hidden_size,
        intermediate_size=2 * hidden_size,
        num_hidden_layers=layers,
        num_attention_heads=4,
        max_position_embeddings=1024,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )


def pretrain(folder: Path, *, steps: int, hidden_size: int, layers: int) -> Path:
    """Train from random weights on all three miniatures' demonstrations, and return the model's folder."""
    torch.manual_seed(0)
    LlamaForCausalLM(make_config(hidden_size, layers)).save_pretrained(folder / "random")
    make_tokenizer().save_pretrained(folder / "random")
    size = min(tasks.SIZES["pretrain"], 32 * steps)
    parts = [load(split="pretrain", limit=size) for load in (tasks.science, tasks.tools, tasks.safety)]
    settings = TrainConfig(
        output_dir=str(folder / "pretrain"),
        warm_start_steps=steps,
        warm_start_learning_rate=3e-3,
        warm_start_column="demonstration",
        prompts_per_step=48,
        gradient_accumulation_steps=1,
        max_completion_length=32,
        lora_rank=0,
        dtype="float32",
        use_cpu=True,
        save_steps=steps,
        progress=False,
    )
    data = concatenate_datasets([part.select_columns(["prompt", "demonstration"]) for part in parts])
    return warm_start(folder / "random", data, settings)
