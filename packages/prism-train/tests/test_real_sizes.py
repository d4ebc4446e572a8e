"""Memory and operations at Qwen2.5-3B's size, on the meta device, where tensors have shapes and no values."""

import contextlib
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, Qwen2Config

import tiny
from prism_infer import Engine, Policy, Request, Sampling
from prism_infer.engine.paged_runner import Shortcuts
from prism_infer.model.features import HeadForm
from prism_infer.model.packing import Group
from prism_train import TrainConfig
from prism_train.learner import learner as learning, slicing
from prism_train.learner.objectives import Reinforce
from prism_train.ranks.cluster import Cluster
from prism_train.rollout.rollouts import Rollouts
from runs import make_learner

META, H100_GB = torch.device("meta"), 85


class Watch(TorchDispatchMode):
    """Counts operations, reads from the device, and the most bytes that were alive. A value that is read is 1."""

    operations = reads = alive = peak = 0

    def __init__(self, device="meta"):
        super().__init__()
        self.device, self.seen = device, weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        on_device = isinstance(args[0], torch.Tensor) and args[0].is_meta if args else False
        self.operations += 1
        if on_device and operation is torch.ops.aten._local_scalar_dense.default:
            self.reads += 1
            return True if args[0].dtype == torch.bool else 1.0
        if on_device and operation is torch.ops.aten._to_copy.default and kwargs.get("device", META) != META:
            self.reads += 1
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        result = operation(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if storage.device.type == self.device and storage not in self.seen:
                self.seen.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.alive += size
        self.peak = max(self.peak, self.alive)


def qwen_3b(layers=36):
    """With what loading would find out by running it."""
    sizes = {"hidden_size": 2048, "intermediate_size": 11008, "num_attention_heads": 16, "num_key_value_heads": 2}
    config = Qwen2Config(**sizes, num_hidden_layers=layers, vocab_size=151936, tie_word_embeddings=True)
    with META:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="prism")
    vars(model).update(prism_path="folded", prism_head=HeadForm(), prism_kv_shape=(layers, 2, 128))
    vars(model)["prism_shortcuts"] = {("meta", torch.bfloat16): Shortcuts(lean=True)}
    return Policy.from_model(model, tiny.make_tokenizer(), ["a", "b", "c"], prefix_length=6)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The meta device has no autocast and no fused Adam, and its attention is not the kernel that a GPU would pick."""

    def attention(query, key, value, mask, *, is_causal, scale, enable_gqa):
        bias = None if mask is None else mask.expand(-1, query.shape[1], -1, -1)
        efficient = torch.ops.aten._scaled_dot_product_efficient_attention
        return efficient(query, key, value, bias, True, is_causal=is_causal, scale=scale)[0]

    linear, autocast, adam = F.linear, torch.autocast, torch.optim.AdamW
    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    monkeypatch.setattr(
        F, "linear", lambda inputs, weight, bias=None: linear(inputs.bfloat16(), weight.bfloat16(), bias)
    )
    monkeypatch.setattr(
        torch,
        "autocast",
        lambda kind, *_, **__: contextlib.nullcontext() if kind != "cpu" else autocast(kind, enabled=False),
    )
    monkeypatch.setattr(torch.optim, "AdamW", lambda groups, fused, **options: adam(groups, **options))
    for module in (slicing, learning):
        monkeypatch.setattr(module, "activation_gb", lambda _: slicing.GPU_ACTIVATION_SHARE * H100_GB)


@pytest.mark.parametrize(("prompt", "completion", "checkpointed"), [(2048, 1024, True), (256, 256, False)])
def test_the_papers_largest_group_updates_within_30_gb_under_defaults(as_on_a_gpu, prompt, completion, checkpointed):
    config = TrainConfig(output_dir="unused", lora_rank=32, dtype="bfloat16", prompts_per_step=1, num_generations=4)
    cluster = Cluster(config)
    cluster.device = META
    rollouts = Rollouts([Group([5] * prompt, [[7] * completion] * 4)], torch.full((1, 4), 0.25), torch.ones(1, 4, 4))
    with Watch() as watch:
        policy = qwen_3b()
        learner = learning.Learner(policy, Reinforce(config, policy.config.branches), config, cluster)
        learner.policy()  # the merged copy that the engine decodes
        learner.update(rollouts, 1)
    print(f"{watch.peak / 1e9:.1f} GB in {learner._slicer(rollouts.groups)}")
    assert 12 < watch.peak / 1e9 < 30 and learner._slicer(rollouts.groups).checkpointed == checkpointed


def test_a_decoding_step_reads_from_the_device_once_in_as_many_operations_for_any_rows():
    with Watch():
        policy = qwen_3b(layers=4)
    counts = []
    for rows in (8, 64, 256):
        with Watch() as watch:
            engine = Engine(policy, row_entries=300, max_batch_size=rows, kv_budget_gb=30)
            for row in range(rows):
                sampling = Sampling(max_new_tokens=20, temperature=1, top_p=0.9, top_logprobs=row % 3, seed=row)
                engine.add(Request((3 + row // 4,) * 20, policy.config.coefficients(), sampling))
            while engine.running < rows:
                engine.step()
            watch.operations = watch.reads = 0
            assert len(engine.step()) == rows
        counts.append((watch.reads, watch.operations))
    assert counts[0][0] == 1 and len(set(counts)) == 1


def test_the_updates_memory_is_linear_in_the_completions_length():
    learner, peaks = make_learner("llama", prompts_per_step=1, lora_rank=16, gradient_accumulation_steps=1)[0], []
    for length in (1024, 4096):
        rollouts = Rollouts(
            [Group([5] * 64, [[7] * length] * 2)], torch.tensor([[0.6, 0.6, -0.2]]), torch.ones(1, 2, 3)
        )
        with Watch("cpu") as watch:
            learner.update(rollouts, 1)
        peaks.append(watch.peak)
    assert peaks[0] < peaks[1] <= 4.5 * peaks[0]
