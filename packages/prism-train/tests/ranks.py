"""What each of two ranks runs for test_distributed.py. One launch does many cases, since starting is slow."""

import itertools
import json
import os
import sys
from pathlib import Path

import torch

from blends import blend_update_errors
from equations import errors_against_the_paper
from prism_infer import PrismError
from prism_rewards import RewardError
from prism_train.algorithms.prism import Prism
from prism_train.learner import slicing
from runs import DATA, even, fixed_rollouts, low, make_learner, saved_tensors, state, train, update_errors

model, out, results = sys.argv[1], Path(sys.argv[2]), {}
STRATEGIES = ["ddp", "zero1", "zero2", "zero3"]

for strategy, update, rank, checkpointing in itertools.product(
    STRATEGIES, ["branch", "frontier"], [0, 4], [False, True]
):
    settings = {
        "gradient_accumulation_steps": 3,
        "max_grad_norm": 0.5 * checkpointing,
        "learning_rate": 0.1 if rank else 0.03,
    }
    learner, errors = update_errors(
        steps=2, distributed=strategy, update=update, lora_rank=rank, gradient_checkpointing=checkpointing, **settings
    )
    engine = learner.backend.module
    stage = None if strategy == "ddp" else engine.zero_optimization_stage()
    results[f"update {strategy} {update} {rank} {checkpointing}"] = [type(engine).__name__, stage, max(errors)]

for strategy in STRATEGIES:
    results[f"iterations {strategy}"] = max(
        update_errors(steps=2, distributed=strategy, update="branch", num_iterations=2, learning_rate=0.03)[1]
    )
    weights = []
    for scale in (1, 1000):
        learner, _ = make_learner(distributed=strategy, update="branch", dtype="bfloat16")
        share = slice(2 * torch.distributed.get_rank(), 2 * torch.distributed.get_rank() + 2)
        before = state(learner)[0]
        learner.update(fixed_rollouts("branch", share, negative_scale=scale), 1)
        weights.append(state(learner)[0])
    results[f"bfloat16 {strategy}"] = torch.equal(*weights) and not torch.equal(before, weights[0])


for strategy in STRATEGIES:
    results[f"paper {strategy}"] = max(errors_against_the_paper(model, out / f"paper-{strategy}", distributed=strategy))
    settings = {"distributed": strategy, "insert_prefix": True, "lora_dropout": 0.3, "gradient_checkpointing": True}
    settings |= {"prompts_per_step": 4, "mini_batch_size": 8, "max_steps": None, "num_train_epochs": 2}
    straight = train(model, out / f"epochs-{strategy}", **settings)
    train(model, out / f"epochs-{strategy}-resumed", **settings | {"num_train_epochs": 1})
    resumed = train(model, out / f"epochs-{strategy}-resumed", **settings)
    same_weights = saved_tensors(out / f"epochs-{strategy}") == saved_tensors(out / f"epochs-{strategy}-resumed")
    results[f"resume {strategy} paper"] = straight == resumed and same_weights
    results[f"gap {strategy}"] = max(row["sampler_logprob_gap"] for row in straight)


for strategy, rank in itertools.product(STRATEGIES, [0, 4]):
    settings = {"distributed": strategy, "lora_rank": rank, "gradient_checkpointing": bool(rank)}
    errors = blend_update_errors(gradient_accumulation_steps=3, learning_rate=0.03, **settings)
    results[f"blend {strategy} {rank}"] = max(errors)
    name, settings = (
        f"blend-{strategy}-{rank}",
        settings | {"method": "blend", "dtype": "bfloat16" if rank else "float32"},
    )
    straight = train(model, out / name, **settings)
    train(model, out / f"{name}-resumed", max_steps=2, **settings)
    resumed = train(model, out / f"{name}-resumed", **settings)
    same_weights = saved_tensors(out / name) == saved_tensors(out / f"{name}-resumed")
    results[f"resume {strategy} blend {rank}"] = straight == resumed and same_weights


# A budget at which the ranks' own numbers of slices differ, and only some updates need checkpointing.
for strategy, gigabytes in itertools.product(STRATEGIES, [2e-4, 4e-4]):
    slicing.CPU_ACTIVATION_GB, usual = gigabytes, slicing.CPU_ACTIVATION_GB
    learner, errors = update_errors(steps=2, distributed=strategy, update="branch", learning_rate=0.03)
    rank = torch.distributed.get_rank()
    slices = learner._slicer(fixed_rollouts("branch", slice(2 * rank, 2 * rank + 2)).groups)
    results[f"sliced {strategy} {gigabytes}"] = [max(errors), *slices]
    slicing.CPU_ACTIVATION_GB = usual
results["patience"] = torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout.total_seconds()


def uneven(completion_ids, **columns):
    lengths.append(max(map(len, completion_ids)))
    return low(completion_ids)


for strategy, rank, dtype in [
    *itertools.product(STRATEGIES, [0, 4], ["float32"]),
    ("zero2", 4, "bfloat16"),
    ("zero3", 0, "bfloat16"),
]:
    lengths, name = [], f"{strategy}-{rank}-{dtype}"
    settings = {"distributed": strategy, "lora_rank": rank, "dtype": dtype, "rewards": {"low": uneven, "even": even}}
    settings |= {
        "max_completion_length": 30,
        "optim": "adamw",
        "beta": 0.1,
        "eval_dataset": DATA.select([0]),
        "eval_steps": 2,
    }
    straight = train(model, out / name, **settings)
    train(model, out / f"{name}-resumed", max_steps=2, **settings)
    resumed = train(model, out / f"{name}-resumed", **settings)
    results[f"resume {name}"] = straight == resumed and saved_tensors(out / name) == saved_tensors(
        out / f"{name}-resumed"
    )
    results["lengths"] = lengths[:4]

results["warm start"] = len(train(model, out / "warm", distributed="zero3", warm_start_steps=2, max_steps=1))


def fails_on_rank_1(trainer_state, **columns):
    assert torch.distributed.get_rank() == 0 or trainer_state.global_step < 2
    return low(**columns)


try:
    train(model, out / "failing", distributed="zero3", rewards={"low": fails_on_rank_1})
except RewardError as error:
    results["failure"] = str(error)


class FailsOnRank1(Prism):
    def advantages(self, rewards, weights):
        self.calls = getattr(self, "calls", 0) + 1
        assert torch.distributed.get_rank() == 0 or self.calls < 3
        return super().advantages(rewards, weights) * (1e38 * 3 if self.calls == 2 and self.config.seed else 1)


for name, settings in {"algorithm": {}, "loss": {"seed": 1}}.items():
    try:
        train(model, out / name, distributed="zero3", algorithm=FailsOnRank1(), **settings)
    except PrismError as error:
        results[f"stopped by the {name}"] = str(error)


class Payload:
    def __reduce__(self):
        return os.mkdir, (str(out / "ran"),)


train(model, out / "pickle", distributed="zero2", max_steps=1)
if torch.distributed.get_rank() == 0:
    for file in (out / "pickle").glob("checkpoints/*/deepspeed/*.pt"):
        torch.save(Payload(), file)
try:
    train(model, out / "pickle", distributed="zero2", max_steps=2)
except PrismError as error:
    results["pickle"] = str(error)

for kind, strategy in [
    ("gemma3", "ddp"),
    ("gemma3", "zero2"),
    ("qwen3_moe", "ddp"),
    ("qwen3_moe", "zero3"),
    ("falcon", "zero3"),
]:
    for method in ("prism", "blend"):
        folder = out / f"{kind}-{strategy}-{method}"
        metrics = train(str(out / kind), folder, distributed=strategy, method=method, max_steps=2)
        results[f"family {folder.name}"] = max(row["sampler_logprob_gap"] for row in metrics)

(out / f"rank-{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
