"""Blend policies for tests, and the blend's formula written the plain way."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from prism_core import token_logprobs
from prism_infer import Policy
from prism_infer.model.blend import RewardAdapters
from prism_train import TrainConfig
from prism_train.learner.learner import Learner
from prism_train.learner.objectives import Reinforce
from prism_train.ranks.cluster import Cluster
from prism_train.rollout.rollouts import Rollouts
from runs import SGD, fixed_rollouts
from tiny import make_model, make_tokenizer

DEFAULT = {"a": 0.5, "b": 0.25, "c": 0.25}
WEIGHTS = torch.tensor([[1, 0, 0], [0.5, 0.25, 0.25], [0.1, 0.2, 0.7], [0, 1, 0]])


def make_blend(kind="llama"):
    """Three rewards, whose adapters differ."""
    policy = Policy.from_model(make_model(kind), make_tokenizer())
    policy.config = policy.config.model_copy(update={"blended": tuple(DEFAULT), "default_weights": DEFAULT})
    layers = [name for name, m in policy.model.named_modules() if isinstance(m, torch.nn.Linear | Conv1D)]
    policy.reward_adapters = RewardAdapters.untrained(policy.model, layers[:-1], 3, 2, seed=0)
    generator = torch.Generator().manual_seed(1)
    for factors in policy.reward_adapters.layers.values():
        factors.up.normal_(std=0.2, generator=generator)
    return policy


def widen_steering(run):
    """A few steps move the rewards' adapters too little to show an error in them."""
    tensors, generator = load_file(file := run / "policy/blend.safetensors"), torch.Generator().manual_seed(0)
    noise = {name: 0.1 * torch.randn(x.shape, generator=generator) for name, x in tensors.items()}
    save_file(noise, file)


def blended_weights(model, layers, scales):
    """W + Σₖ (wₖ − w⁰ₖ)·2·BₖAₖ by the weight's name, for `functional_call`."""
    weights = {}
    for name, (down, up) in layers.items():
        parts = zip(scales, up.chunk(len(scales), 1), down.chunk(len(scales)), strict=True)
        change, layer = sum(2 * scale * b @ a for scale, b, a in parts), model.get_submodule(name)
        own = f"{name}.base_layer.weight" if hasattr(layer, "base_layer") else f"{name}.weight"
        weights[own] = layer.weight + (change.T if isinstance(layer, Conv1D) else change)
    return weights


def plain_logprobs(model, prompt, reply, weights=None, temperature=1.0):
    inputs = {"input_ids": torch.tensor([[*prompt, *reply[:-1]]]), "use_cache": False}
    logits = torch.func.functional_call(model, weights or {}, (), inputs, tie_weights=False).logits[
        0, len(prompt) - 1 :
    ]
    return token_logprobs(logits, torch.tensor(reply), temperature=temperature)


def blend_update_errors(kind="qwen2", **settings):
    """The relative error of two SGD updates of the shared weights and of the adapters, against one row at a time."""
    own = {"method": "blend", "prompts_per_step": 4, "blend_learning_rate": 0.05, "blend_rank": 2, "max_grad_norm": 0}
    config = TrainConfig(output_dir="unused", **SGD | own | settings)
    policy, cluster, rollouts = make_blend(kind), Cluster(config), fixed_rollouts("frontier")
    learner = Learner(policy, Reinforce(config, policy.config.branches), config, cluster)

    def state():
        now = learner.policy()
        return flat(now.model, now.reward_adapters.layers), copy.deepcopy(now.reward_adapters.layers)

    def flat(model, layers):
        parts = (model.parameters(), (factor for pair in layers.values() for factor in pair))
        return [torch.cat([p.detach().flatten() for p in part]) for part in parts]

    before, layers = state()
    share = slice(4 * cluster.rank // cluster.size, 4 * (cluster.rank + 1) // cluster.size)
    model = adapted = make_model(kind)
    if config.lora_rank:
        torch.manual_seed(config.seed)
        adapted = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")).eval()
    groups = [
        {"params": [p for p in model.parameters() if p.requires_grad], "lr": config.learning_rate},
        {"params": [factor.requires_grad_() for pair in layers.values() for factor in pair], "lr": 0.05},
    ]
    optimizer, count = torch.optim.SGD(groups), sum(len(ids) for g in rollouts.groups for ids in g.completions)
    for step in (1, 2):
        learner.update(Rollouts(rollouts.groups[share], WEIGHTS[share], rollouts.advantages[share]), step)
        for group, weights, advantages in zip(rollouts.groups, WEIGHTS, rollouts.advantages, strict=True):
            for reply, advantage in zip(group.completions, advantages, strict=True):
                blended = blended_weights(model, layers, weights - torch.tensor(list(DEFAULT.values())))
                logprobs = plain_logprobs(model, group.prompt_ids, reply, blended, config.temperature)
                (-advantage * logprobs.sum() / count).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    wanted = flat(adapted.merge_and_unload() if config.lora_rank else model, layers)
    triples = zip(before, state()[0], wanted, strict=True)
    return [((ours - right).norm() / (right - start).norm()).item() for start, ours, right in triples]
