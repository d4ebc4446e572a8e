"""What the speed benchmarks can be asked to time."""

from dataclasses import dataclass

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU_PARTS = ("check", "decode", "train")

# hidden size, MLP size, layers, query heads, key heads, vocabulary
SHAPES = {
    "random-tiny": (64, 128, 2, 4, 2, 512),
    "random-qwen2.5-0.5b": (896, 4864, 24, 14, 2, 151936),
    "random-qwen2.5-1.5b": (1536, 8960, 28, 12, 2, 151936),
    "random-qwen2.5-3b": (2048, 11008, 36, 16, 2, 151936),
}


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """What every trainer is given. Each takes one group per forward pass.

    Args:
        model: A hub id, a folder, or a shape such as random-qwen2.5-1.5b.
        steps: Timed after one warm-up step; the median counts.
    """

    model: str = DEFAULT_MODEL
    prompt_tokens: int = 512
    completion_tokens: int = 32
    prompts: int = 2
    generations: int = 8
    rewards: int = 3
    lora_rank: int = 8
    gradient_checkpointing: bool = False
    steps: int = 2
    dtype: str = "auto"
