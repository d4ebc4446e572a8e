"""Tiny real models and a byte-level tokenizer, built offline, for every package's tests."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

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
    "gemma2": {**SIZES, "head_dim": 8, "sliding_window": 6, "final_logit_softcapping": 2.0},
    "granite": {**SIZES, "logits_scaling": 4.0},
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
        attn_implementation="eager" if kind == "gemma2" else "sdpa",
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
