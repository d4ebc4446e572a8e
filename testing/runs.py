"""Small training runs, and an update written the plain way to compare the trainer's with."""

import copy
import random

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from prism_core import token_logprobs
from prism_infer.model.packing import Group
from prism_rewards import bounded
from prism_train import TrainConfig, Trainer
from prism_train.learner.learner import Learner
from prism_train.learner.objectives import Reinforce
from prism_train.ranks.cluster import Cluster
from prism_train.rollout.rollouts import Rollouts
from tiny import branch_logits, make_model, make_policy

DATA = Dataset.from_dict({"prompt": ["a", "bb", "ccc", "dd d", "e"], "completion": ["ok"] * 5})
SETTINGS = {
    "max_steps": 4,
    "prompts_per_step": 2,
    "num_generations": 4,
    "max_completion_length": 6,
    "learning_rate": 1e-2,
    "dtype": "float32",
    "use_cpu": True,
    "progress": False,
}
# SGD, because Adam hides errors of scale.
SGD = SETTINGS | {"optim": "sgd", "learning_rate": 0.1, "prefix_learning_rate": 0.5, "temperature": 0.7, "lora_rank": 0}


@bounded((0, 1))
def low(completion_ids, **_):
    return [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]


@bounded((0, 1))
def even(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def trainer(model, folder, rewards=None, dataset=DATA, eval_dataset=None, algorithm=None, **settings):
    config = TrainConfig(output_dir=folder, **SETTINGS | settings)
    return Trainer(model, rewards or {"low": low, "even": even}, dataset, config, eval_dataset, algorithm=algorithm)


def train(model, folder, **options):
    """Returns the metrics, without timings."""
    run = trainer(model, folder, **options)
    run.train()
    return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in run.folder.metrics()]


def saved_tensors(folder):
    return {path.name: path.read_bytes() for path in sorted((folder / "policy").glob("*.safetensors"))}


def fixed_rollouts(update, part=slice(None), negative_scale=1.0):
    draw, generator = random.Random(0), torch.Generator().manual_seed(0)
    groups = [
        Group([draw.randrange(259) for _ in range(size)], [[draw.randrange(259) for _ in range(n)] for n in lengths])
        for size, lengths in ((9, (1, 2, 7, 8)), (2, (3, 3, 1, 5)), (5, (12, 9, 2, 2)), (14, (1, 1, 4, 1)))
    ]
    coefficients = torch.tensor([[0.6, 0.6, -0.2], [1.0, 0.2, -0.2], [0.1, 1.1, -0.2], [0.9, 0.3, -0.2]])
    advantages = torch.randn(4, 4, 3 if update == "branch" else 1, generator=generator)
    advantages[..., 2:] *= negative_scale
    return Rollouts(groups[part], coefficients[part], advantages[part])


def start_policy(kind):
    policy = make_policy(kind)
    policy.offsets *= 0.05  # so that ratios lie on both sides of the clip
    return policy


def make_learner(kind="qwen2", reference=None, **settings):
    config = TrainConfig(output_dir="unused", **SGD | {"prompts_per_step": 4} | settings)
    policy, cluster = start_policy(kind), Cluster(config)
    policy.model.to(cluster.dtype)
    return Learner(policy, Reinforce(config, policy.config.branches), config, cluster, reference=reference), config


def state(learner):
    policy = learner.policy()
    return torch.cat([p.flatten() for p in policy.model.parameters()]), policy.offsets.clone()


def reference_state(kind, config, steps):
    """Every row alone through the stock model, whole logits, and a frozen twin for the negative branch."""
    start, model, rollouts = start_policy(kind), make_model(kind), fixed_rollouts(config.update)
    if config.lora_rank:
        torch.manual_seed(config.seed)
        model = get_peft_model(
            model, LoraConfig(r=config.lora_rank, lora_alpha=2 * config.lora_rank, target_modules="all-linear")
        ).eval()
    offsets, weights = start.offsets.requires_grad_(), [p for p in model.parameters() if p.requires_grad]
    high = 1 + (config.epsilon_high or 0.2)
    count = sum(len(ids) for group in rollouts.groups for ids in group.completions)
    for _ in range(steps):
        old = {}
        for _ in range(config.num_iterations):
            frozen, scaled, loss = copy.deepcopy(model).requires_grad_(False), start.config.prefix_scale * offsets, 0
            for b, group in enumerate(rollouts.groups):
                for g, ids in enumerate(group.completions):
                    parts = ((model, scaled[:2]), (frozen, scaled[2:]))
                    logits = torch.cat([branch_logits(*part, group.prompt_ids, ids) for part in parts])
                    logits = torch.cat([logits, torch.einsum("k,ktv->tv", rollouts.coefficients[b], logits)[None]])
                    logprobs = token_logprobs(logits, torch.tensor([ids] * 4), temperature=config.temperature)
                    trained = logprobs[:3] if config.update == "branch" else logprobs[3:]
                    ratio = (trained - old.setdefault((b, g), logprobs[3].detach())).exp()
                    ratio = ratio if config.update == "branch" else ratio.clamp(max=3)
                    advantage = rollouts.advantages[b, g][:, None]
                    loss = loss - torch.minimum(ratio * advantage, ratio.clamp(0.8, high) * advantage).sum() / count
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, config.max_grad_norm or torch.inf)
            with torch.no_grad():
                for weight in weights:
                    weight -= config.learning_rate * weight.grad
                for offset, gradient in zip(offsets, offsets.grad, strict=True):
                    offset -= (
                        config.prefix_learning_rate * gradient * min(1, (config.max_grad_norm or 1e9) / gradient.norm())
                    )
            model.zero_grad()
            offsets.grad = None
    model = model.merge_and_unload() if config.lora_rank else model
    return torch.cat([p.detach().flatten() for p in model.parameters()]), offsets.detach()


def update_errors(kind="qwen2", steps=3, **settings):
    """The relative error of the backbone's update and of each branch's, against the reference."""
    learner, config = make_learner(kind, **settings)
    cluster = Cluster(config)
    share = slice(4 * cluster.rank // cluster.size, 4 * (cluster.rank + 1) // cluster.size)
    before = state(learner)
    for step in range(1, steps + 1):
        rollouts = learner.with_old_logprobs(fixed_rollouts(config.update, share))
        for _ in range(config.num_iterations):
            learner.update(rollouts, step)
    parts = [(weights, *offsets) for weights, offsets in (before, state(learner), reference_state(kind, config, steps))]
    return learner, [
        ((ours - wanted).norm() / (wanted - start).norm()).item() for start, ours, wanted in zip(*parts, strict=True)
    ]
