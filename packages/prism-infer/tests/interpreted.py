"""What test_kernels.py runs in Triton's interpreter, which must be chosen before a kernel is defined."""

import dataclasses
import json

import torch

from blends import make_blend
from prism_infer import Engine, Request, Sampling
from prism_infer.engine.kernel_check import kernel_error
from prism_infer.engine.paged_runner import Shortcuts
from prism_infer.engine.shortcuts import working
from tiny import make_policy

gaps = {
    "float32": kernel_error(torch.device("cpu"), torch.float32, heads=(6, 2), size=24),
    "float16": kernel_error(torch.device("cpu"), torch.float16, heads=(2, 2), size=16),
}

# A "graph" that runs its pass again, from the same padded buffers as a captured one would read.
replayed = Shortcuts(lean=True, kernel=True, graphs=lambda: lambda run: run)
for name, policy in {"gemma2": make_policy("gemma2", num_hidden_layers=1), "blend": make_blend("qwen2")}.items():
    weights = [policy.config.all_on(reward) for reward in policy.config.rewards[:2]]
    requests = [
        Request(tuple(range(3, length)), policy.config.coefficients(own), Sampling(max_new_tokens=count))
        for length, own, count in ((30, weights[0], 2), (30, weights[0], 3), (8, weights[1], 3))
    ]
    expected = policy.decode(requests)
    vars(policy.model)["prism_shortcuts"] = {("cpu", torch.float32): replayed._replace(lean=name == "blend")}
    stale = dataclasses.replace(policy, offsets=0 * policy.offsets)
    if name == "blend":
        layers = {at: pair._replace(up=0 * pair.up) for at, pair in policy.reward_adapters.layers.items()}
        stale.reward_adapters = dataclasses.replace(policy.reward_adapters, layers=layers)
    engine = Engine(stale, row_entries=64, max_batch_size=3)
    engine.warm_up()
    engine.refresh(policy)
    pairs = zip(engine.in_order(requests), expected, strict=True)
    gaps[name] = max(abs(a - b) for ours, own in pairs for a, b in zip(ours.logprobs, own.logprobs, strict=True))


def stuck(run):
    """As a graph that had read its inputs only once."""
    output = run()
    return lambda: output


policy = make_policy(num_hidden_layers=1, rewards="a")
kept = working(policy, replayed._replace(graphs=lambda: stuck))
print(json.dumps({"gaps": gaps, "kept": [kept.lean, kept.kernel, kept.graphs]}))
