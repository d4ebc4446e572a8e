"""Tiny real models and a byte-level tokenizer, built offline, for every package's tests."""

import json
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
)

from prism_infer import Policy
from prism_infer.prompts.encoding import encode_prompt

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "f"}}]
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
ARCHITECTURES = {
    "llama": SIZES,
    "qwen2": {**SIZES, "tie_word_embeddings": True},
    "qwen3": {**SIZES, "head_dim": 16},
    "mistral": {**SIZES, "sliding_window": None},
    "phi": SIZES,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "gemma2": {
        **SIZES,
        "head_dim": 8,
        "sliding_window": 6,
        "final_logit_softcapping": 2.0,
        "attn_logit_softcapping": 0.5,
    },
    "granite": {**SIZES, "logits_scaling": 4.0},
    "gpt_oss": {**SIZES, "head_dim": 8, "sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 2},
    "falcon": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},  # which gets plain rows
}


def make_tokenizer(template=TEMPLATE):
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=template
    )


def make_model(kind="llama", **overrides):
    ids = {"vocab_size": 259, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **{**ids, **ARCHITECTURES[kind], **overrides}),
        attn_implementation="eager" if kind in ("gemma2", "gpt_oss") else "sdpa",
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.2)
    return model.eval()


def save_model(folder, kind="llama", **overrides):
    make_model(kind, **overrides).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def save_classifier(folder, id2label=None):
    config = make_model().config
    config.id2label = id2label or {0: "score"}
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def save_score_model(folder, bias=False):
    """A classifier in align-anything's layout: another name for the head, and no labels in the config."""
    weights, config = Path(save_classifier(folder), "model.safetensors"), Path(folder, "config.json")
    tensors = load_file(weights)
    tensors["score_head.weight"] = tensors.pop("score.weight")
    save_file(tensors | ({"score_head.bias": torch.ones(1)} if bias else {}), weights, metadata={"format": "pt"})
    fields = {name: value for name, value in json.loads(config.read_text()).items() if "label" not in name}
    config.write_text(json.dumps(fields | {"architectures": ["AccustomedLlamaRewardModel"]}))
    return str(folder)


def make_policy(kind="llama", rewards=("a", "b"), **overrides):
    """A policy whose branches differ."""
    policy = Policy.from_model(make_model(kind, **overrides), make_tokenizer(), list(rewards))
    policy.offsets.normal_(generator=torch.Generator().manual_seed(1))
    return policy


def branch_logits(model, offsets, prompt_ids, completion_ids):
    """The reference: each branch alone, unpadded and uncached, through the model's own forward. -> [K,T,V]."""
    embeddings = model.get_input_embeddings()(torch.tensor([*prompt_ids, *completion_ids[:-1]]))
    end = len(prompt_ids)
    used = min(end, offsets.shape[1])
    logits = []
    for offset in offsets:
        shifted = torch.cat([embeddings[: end - used], embeddings[end - used : end] + offset[-used:], embeddings[end:]])
        logits.append(model(inputs_embeds=shifted[None], use_cache=False).logits[0, end - 1 :])
    return torch.stack(logits)


def scripted_policy(reply):
    """A real model, fitted to give `reply` to any prompt of "hi" with or without `TOOLS`."""
    model, tokenizer = make_model(initializer_range=0.05), make_tokenizer()
    target = [*tokenizer(reply, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
    prompts = [encode_prompt(tokenizer, "hi", tools=tools) for tools in (None, TOOLS)]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(120):
        for prompt in prompts:
            model(torch.tensor([prompt + target]), labels=torch.tensor([[-100] * len(prompt) + target])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    return Policy.from_model(model, tokenizer, ["a", "b"])


def sentencepiece_tokenizer(byte_fallback=True, template=TEMPLATE):
    """Llama 2's kind, or without byte fallback T5's. Both write a space as ▁, and put one before the first word."""
    letters = ["▁", *map(chr, range(33, 127)), "▁P", "▁a"]
    if byte_fallback:
        symbols = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
        vocabulary = {symbol: i for i, symbol in enumerate(symbols)}
        return LlamaTokenizer(vocab=vocabulary, merges=[("▁", "P"), ("▁", "a")], chat_template=template)
    backend = Tokenizer(models.Unigram([(symbol, -1.0) for symbol in ["<unk>", "<s>", "</s>", *letters, "é"]], 0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def reciting_model(tokenizer, pieces):
    """A real model that answers any prompt with `pieces`, which are distinct tokens, and then ends.

    Its layer adds nothing, so each token's one-hot embedding picks the next through the head.
    """
    tokenizer.add_tokens([piece for piece in pieces if piece not in tokenizer.get_vocab()])
    ids, size = tokenizer.convert_tokens_to_ids(pieces), len(tokenizer)
    model = make_model(vocab_size=size, hidden_size=8 * (size // 8 + 1), num_hidden_layers=1).requires_grad_(False)
    following = torch.full((size,), ids[0])
    following[ids] = torch.tensor([*ids[1:], tokenizer.eos_token_id])
    for weight in (model.model.layers[0].self_attn.o_proj.weight, model.model.layers[0].mlp.down_proj.weight):
        weight.zero_()
    torch.nn.init.eye_(model.model.embed_tokens.weight)
    model.lm_head.weight.zero_()[following, torch.arange(size)] = 3
    return model


def save_reciting(folder, tokenizer, pieces):
    reciting_model(tokenizer, pieces).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def published_template(name):
    """A real model's chat template, from the copies that TRL ships."""
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()
