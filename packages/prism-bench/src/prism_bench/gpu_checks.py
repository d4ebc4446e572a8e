"""Each GPU path against a plain reference, on random weights. A check gives a figure, which must not pass its limit."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedModel

from prism_bench import machine
from prism_bench.speed.shapes import model_to_time, random_prompts
from prism_core import compose_logits, token_logprobs
from prism_infer import Policy, Request, Sampling
from prism_infer.internal import Group, kernel_error, pack, packed_forward, project, shortcuts_for
from prism_train import TrainConfig, Trainer
from prism_train.internal import RunFolder

PREFIX_LENGTH = 6


class Check(NamedTuple):
    measure: Callable[[torch.device, str], float]  # on a device, at a shape of `SHAPES`
    limit: float
    runs_on_a_cpu: bool = True


def _policy(device: torch.device, shape: str, dtype: torch.dtype) -> Policy:
    policy = Policy.from_model(*model_to_time(shape, dtype, device), ["a", "b", "c"], prefix_length=PREFIX_LENGTH)
    policy.offsets.normal_()
    return policy


def _plain_logits(model: PreTrainedModel, offsets: Tensor, prompt: list[int], reply: list[int]) -> Tensor:
    """Each branch as a row of its own, through transformers' attention. -> [K,T,V]."""
    ids, end = torch.tensor([*prompt, *reply[:-1]], device=offsets.device), len(prompt)
    shifts = torch.nn.functional.pad(offsets, (0, 0, end - PREFIX_LENGTH, len(reply) - 1))
    embeddings = (model.get_input_embeddings()(ids) + shifts).to(model.dtype)
    return model(inputs_embeds=embeddings, use_cache=False).logits[:, end - 1 :].float()


def kernel_gap(device: torch.device, shape: str) -> float:
    return kernel_error(device, torch.bfloat16, heads=(16, 2), size=128)


def shortcuts_left_out(device: torch.device, shape: str) -> float:
    """Of the joined layers, the kernel and the graphs, which the engine tries when it starts."""
    return sum(not taken for taken in shortcuts_for(_policy(device, shape, torch.bfloat16)))


@torch.no_grad()
def decoding_gap(device: torch.device, shape: str, dtype: torch.dtype) -> float:
    """The largest in log-prob, between the engine and each branch alone. Pairs of requests share a prompt."""
    policy = _policy(device, shape, dtype)
    prompts = random_prompts(3, 400, policy.vocabulary.size).tolist()
    requests = [
        Request(
            tuple(prompts[row // 2][: 20 + 150 * (row // 2)]),
            policy.config.coefficients({"a": 1, "b": row, "c": 2}),
            Sampling(max_new_tokens=40 - 7 * row, temperature=1, seed=row, ignore_eos=True),
        )
        for row in range(6)
    ]
    gaps = []
    for request, out in zip(requests, policy.decode(requests, max_batch_size=4), strict=True):
        own = _plain_logits(policy.model, policy.scaled_offsets, list(request.prompt_ids), out.token_ids)
        logits = compose_logits(own[:-1], own[-1], request.coefficients[:-1], -request.coefficients[-1]).cpu()
        gaps.append((token_logprobs(logits, torch.tensor(out.token_ids)) - torch.tensor(out.logprobs)).abs().max())
    return torch.stack(gaps).max().item()


def gradient_gap(device: torch.device, shape: str, dtype: torch.dtype) -> float:
    """The relative error of the offsets' gradient through the update's attention, with replies of several blocks."""
    policy = _policy(device, shape, dtype)
    model, offsets = policy.model, policy.scaled_offsets.requires_grad_()
    prompt, *replies = random_prompts(3, 600, policy.vocabulary.size).tolist()
    replies[1] = replies[1][:40]

    def gradient(logits: Tensor, tokens: list[int]) -> Tensor:
        ids = torch.tensor(tokens, device=device).expand(len(offsets), -1)
        return torch.autograd.grad(token_logprobs(logits, ids).sum(), offsets)[0]

    hidden, _ = packed_forward(model, pack([Group(prompt, replies)], PREFIX_LENGTH, device), offsets, training=True)
    ours = gradient(project(model, hidden), replies[0] + replies[1])
    plain = torch.stack([gradient(_plain_logits(model, offsets, prompt, reply), reply) for reply in replies]).sum(0)
    return ((ours - plain).norm() / plain.norm()).item()


def gradients_not_finite(device: torch.device, shape: str) -> float:
    """cuDNN's attention gives NaN under a mask, with very negative scores and 64 keys over a multiple of 128."""
    policy = _policy(device, shape, torch.bfloat16)
    for layer in policy.model.model.layers:
        layer.self_attn.q_proj.bias.fill_(8)
        layer.self_attn.k_proj.bias.fill_(-8)
    offsets, (prompt, reply) = policy.scaled_offsets.requires_grad_(), random_prompts(2, 128, 500).tolist()
    packing = pack([Group(prompt, [reply[:65]])], PREFIX_LENGTH, device)
    packed_forward(policy.model, packing, offsets, training=True)[0].float().square().mean().backward()
    return (~offsets.grad.isfinite()).sum().item()  # type: ignore[union-attr]


def _train(device: torch.device, shape: str, prompt_tokens: int, **settings: Any) -> list[dict[str, Any]]:
    """The metrics of a run on three rewards, which all pay for tokens in the lower half of the vocabulary."""
    with tempfile.TemporaryDirectory() as scratch:
        model, tokenizer = model_to_time(shape, torch.bfloat16, device)
        half = model.config.vocab_size // 2
        for part in (model, tokenizer):
            part.save_pretrained(Path(scratch, "model"))
        del model

        def low(completion_ids: list[list[int]], **_: object) -> list[float]:
            return [sum(token < half for token in ids) / len(ids) for ids in completion_ids]

        prompts = ["".join(f"<{token}>" for token in ids) for ids in random_prompts(64, prompt_tokens, 500).tolist()]
        config = TrainConfig(output_dir=f"{scratch}/run", progress=False, use_cpu=device.type == "cpu", **settings)
        Trainer(
            Path(scratch, "model"), dict.fromkeys("abc", low), Dataset.from_dict({"prompt": prompts}), config
        ).train()
        return RunFolder(config.output_dir).metrics()


def training_shortfall(device: torch.device, shape: str, **settings: Any) -> float:
    """1 minus a reward that a tiny model must learn, about 0.5 at the start."""
    sizes = {"max_steps": 40, "prompts_per_step": 2, "max_completion_length": 8, "learning_rate": 1e-2}
    return 1 - sum(row["rewards/a/mean"] for row in _train(device, "random-tiny", 12, **sizes | settings)[-5:]) / 5


def lora_gap(device: torch.device, shape: str) -> float:
    """The relative change of a LoRA's gradient norm when its update is sliced and checkpointed."""
    sizes = {"max_steps": 1, "prompts_per_step": 2, "max_completion_length": 16}
    whole, sliced = (
        _train(device, shape, 40, gradient_accumulation_steps=count, gradient_checkpointing=count > 1, **sizes)[0]
        for count in (1, 3)
    )
    return abs(sliced["grad_norm"] / whole["grad_norm"] - 1)


def rollout_gap(device: torch.device, shape: str, method: str) -> float:
    """Between the sampler's log-probs and the trainer's, for 256 rows at once, as a LoRA is refreshed."""
    sizes = {"max_steps": 3, "prompts_per_step": 32, "max_batch_size": 256, "max_completion_length": 8}
    rates = {"learning_rate": 1e-3, "blend_learning_rate": 1e-2}
    return max(row["sampler_logprob_gap"] for row in _train(device, shape, 20, method=method, **sizes | rates))


def paper_size_gb(device: torch.device, shape: str) -> float:
    """The peak of one step on the paper's largest group, under defaults, with a KV budget that just holds it."""
    sizes = {"max_steps": 1, "prompts_per_step": 1, "num_generations": 4, "max_completion_length": 1024}
    machine.reset_peak_memory(device)
    _train(device, "random-qwen2.5-3b", 2048, lora_rank=32, kv_budget_gb=1, **sizes)
    return machine.peak_memory_gb(device)


CHECKS = {
    "the kernel in bfloat16": Check(kernel_gap, 0.03, runs_on_a_cpu=False),
    "shortcuts left out": Check(shortcuts_left_out, 0, runs_on_a_cpu=False),
    "float32 decoding": Check(partial(decoding_gap, dtype=torch.float32), 1e-3),
    "bfloat16 decoding": Check(partial(decoding_gap, dtype=torch.bfloat16), 0.25),
    "float32 gradient": Check(partial(gradient_gap, dtype=torch.float32), 1e-3),
    "bfloat16 gradient": Check(partial(gradient_gap, dtype=torch.bfloat16), 0.1),
    "gradients not finite": Check(gradients_not_finite, 0),
    "full training": Check(partial(training_shortfall, lora_rank=0), 0.3),
    "LoRA, sliced and checkpointed": Check(lora_gap, 0.05),
    "256 rows, PRISM": Check(partial(rollout_gap, method="prism"), 0.05),
    "256 rows, blend": Check(partial(rollout_gap, method="blend"), 0.05),
    "GB at the paper's size": Check(paper_size_gb, 30, runs_on_a_cpu=False),
}
