"""Memory and pauses on long inputs, with a two-layer model, so that only what grows with their length shows.

python benchmarks/long_inputs.py
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from datasets import Dataset

from prism_bench import machine
from prism_bench.speed.shapes import model_to_time, random_prompts
from prism_infer import Engine, Policy, Request, Sampling
from prism_train import TrainConfig, Trainer
from prism_train.internal import RunFolder

CPU = torch.device("cpu")


def tiny():
    model, tokenizer = model_to_time("random-tiny", torch.float32, CPU)
    model.config.max_position_embeddings = 40_000
    return model, tokenizer


def train(prompt, completion, samples):
    """One PRISM step with two rewards, in one slice. -> peak GB, what the step added, and the replies' mean length."""

    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    with tempfile.TemporaryDirectory() as folder:
        model, tokenizer = tiny()
        model.get_output_embeddings().weight.data[-1] = 0  # with top_k, its stop token is then never drawn
        for part in (model, tokenizer):
            part.save_pretrained(f"{folder}/model")
        data = Dataset.from_dict({"prompt": ["".join(f"<{i}>" for i in random_prompts(1, prompt, 500)[0].tolist())]})
        shared = {"max_steps": 1, "prompts_per_step": 1, "num_generations": samples, "top_k": 50, "progress": False}
        peaks = []
        for length in (8, completion):
            config = TrainConfig(
                output_dir=f"{folder}/{length}", max_completion_length=length, dtype="float32", use_cpu=True, **shared
            )
            Trainer(f"{folder}/model", {"a": reward, "b": reward}, data, config).train()
            peaks.append(machine.peak_memory_gb(CPU))
        return peaks[1], peaks[1] - peaks[0], RunFolder(config.output_dir).metrics()[0]["completions/mean_length"]


def alone(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(train, *arguments).result()


def longest_pause(count, seed):
    """Of a running stream, in CPU seconds, while that many prompts of 4,000 tokens arrive."""
    policy = Policy.from_model(*tiny(), ["a", "b"])
    engine, mixture = Engine(policy, row_entries=8000), policy.config.coefficients()
    engine.add(Request((5,), mixture, Sampling(max_new_tokens=500, ignore_eos=True)))
    prompts = random_prompts(count + seed, 4000, 500)[seed:].tolist()
    arrivals, pauses = [engine.add(Request(tuple(ids), mixture, Sampling(max_new_tokens=1))) for ids in prompts], []
    while not arrivals[-1].finish_reason:
        start = time.thread_time()
        engine.step()
        pauses.append(time.thread_time() - start)
    return max(pauses)


if __name__ == "__main__":
    one, many = (min(longest_pause(count, seed) for seed in range(3)) for count in (1, 16))
    print(
        f"Longest pause: {1000 * one:.0f} ms behind one prompt of 4,000 tokens, {1000 * many:.0f} ms behind 16",
        flush=True,
    )
    (_, short, few), (_, long, more) = alone(64, 1024, 8), alone(64, 4096, 8)
    print(
        f"8 replies of {few:.0f} tokens add {short:.2f} GB, and of {more:.0f}, {long:.2f} GB: {long / short:.1f} times",
        flush=True,
    )
    peak, _, length = alone(32_768, 4096, 4)
    print(f"A prompt of 32,768 tokens with 4 replies of {length:.0f} peaks at {peak:.2f} GB")
