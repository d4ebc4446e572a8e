"""Every training setting. Where TRL's GRPOConfig has the same one, it has the same name."""

import math
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, field_validator
from pydantic.dataclasses import dataclass

from prism_core import DEFAULT_GAMMA, NegativeWeighting
from prism_infer import Sampling
from prism_infer.engine.engine import DEFAULT_BATCH_SIZE
from prism_infer.policy.config import MAX_GAMMA
from prism_rewards.scoring import DEFAULT_TIMEOUT_S

# These leave what is learned alone, so a run may be resumed with other values.
FREE_SETTINGS = frozenset(
    {
        *("output_dir", "max_steps", "save_steps", "save_total_limit", "eval_steps", "report_to", "progress"),
        *("reward_timeout_s", "max_batch_size", "kv_budget_gb", "num_completions_to_log", "use_cpu"),
        *("gradient_checkpointing", "gradient_accumulation_steps", "trust_remote_code", "model_revision"),
    }
)
_ABOVE_ZERO = (
    *("max_steps", "prompts_per_step", "num_generations", "max_completion_length", "max_prompt_length"),
    *("temperature", "top_p", "num_iterations", "epsilon", "epsilon_high", "weight_concentration", "prefix_length"),
    *("learning_rate", "lora_alpha", "gradient_accumulation_steps", "max_batch_size", "kv_budget_gb", "save_steps"),
    *("save_total_limit", "eval_steps", "reward_timeout_s", "warm_start_learning_rate"),
)
_ZERO_OR_MORE = (
    *(
        "top_k",
        "beta",
        "gamma",
        "prefix_learning_rate",
        "warmup_steps",
        "weight_decay",
        "max_grad_norm",
    ),
    *("default_weight_share", "lora_rank", "warm_start_steps", "num_completions_to_log"),
)


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid", allow_inf_nan=False))
class TrainConfig:
    """How to train.

    Args:
        output_dir: The run folder. A run that is already there is resumed.
        method: PRISM, or a baseline with a single branch.
        max_steps: A step is one batch of rollouts and `num_iterations` updates on it.
        prompts_per_step: Over all ranks, whose number must divide it.
        num_generations: Completions per prompt.
        max_prompt_length: In tokens, after the chat template. By default, what the model's context leaves.
        overlong_prompts: Stop before training, or drop them and say how many.
        reward_weights: A weight for every reward: a baseline's trade-off, or PRISM's default one. Equal if left out.
        update: "branch" is the paper's rule and "frontier" is ours. By default "frontier", unless
            `negative_weighting`, `shared_positive` or `individual_rollouts` asks for "branch".
        weight_concentration: Of the Dirichlet that draws each prompt's weights; null always uses `reward_weights`.
        default_weight_share: Of the prompts, which use `reward_weights` and not a draw. More favours the default
            trade-off, and less widens the range of steering.
        gamma: The negative branch's weight.
        negative_weighting: How failures are combined for the negative branch.
        shared_positive: Ablation: one positive branch, trained on the GDPO advantage.
        negative_branch: Ablation, if false: no negative branch.
        individual_rollouts: Ablation: prompts are dealt to the branches, each of which samples and learns alone.
        prefix_length: How many of the prompt's last tokens carry offsets. By default, the template's closing tokens.
        beta: Weight of the KL to the base model.
        learning_rate: By default 1e-4 with LoRA and 1e-6 without.
        prefix_learning_rate: For the branches' offsets.
        max_grad_norm: Applied to the backbone and to each branch's offsets separately; 0 is off.
        lora_rank: 0 trains all weights.
        lora_alpha: By default twice the rank.
        lora_target_modules: By default every linear layer but the head.
        model_revision: Of a hub model. The commit that it stands for is recorded, and a resumed run must have it.
        dtype: By default bfloat16 where the hardware has it. Updates always accumulate in float32.
        distributed: What ranks started by torchrun or accelerate launch use.
        gradient_accumulation_steps: Slices of each rank's completions. By default one per prompt, or per four
            when distilling.
        max_batch_size: Completions decoded at once on each rank.
        kv_budget_gb: KV cache for rollouts. By default half of a GPU's free memory, or 4 on a CPU.
        warm_start_steps: Supervised steps on `warm_start_column` before RL, the same for every method.
        eval_steps: How often to score the evaluation prompts. The last step always does.
        reward_timeout_s: For one call of one reward.
    """

    output_dir: str
    method: Literal["prism", "grpo-sum", "grpo-product", "gdpo"] = "prism"
    max_steps: int = 100
    seed: int = 0

    prompts_per_step: int = 8
    num_generations: int = 8
    max_completion_length: int = 512
    max_prompt_length: int | None = None
    overlong_prompts: Literal["error", "drop"] = "error"
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0

    reward_weights: dict[str, float] | None = None
    update: Literal["branch", "frontier"] | None = None
    weight_concentration: float | None = 0.5
    default_weight_share: float = 0.5
    gamma: float = DEFAULT_GAMMA
    negative_weighting: NegativeWeighting = "soft_conjunction"
    shared_positive: bool = False
    negative_branch: bool = True
    individual_rollouts: bool = False
    prefix_length: int | None = None

    num_iterations: int = 1
    epsilon: float = 0.2
    epsilon_high: float | None = None
    beta: float = 0.0
    optim: Literal["adamw", "sgd"] = "adamw"
    learning_rate: float | None = None
    prefix_learning_rate: float = 2e-2
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: int = 0
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0

    lora_rank: int = 16
    lora_alpha: int | None = None
    lora_target_modules: list[str] | None = None
    model_revision: str | None = None
    trust_remote_code: bool = False
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    use_cpu: bool = False
    distributed: Literal["ddp", "zero1", "zero2", "zero3"] = "ddp"
    gradient_accumulation_steps: int | None = None
    gradient_checkpointing: bool = False
    max_batch_size: int = DEFAULT_BATCH_SIZE
    kv_budget_gb: float | None = None

    warm_start_steps: int = 0
    warm_start_learning_rate: float = 5e-4
    warm_start_column: str = "completion"

    save_steps: int = 50
    save_total_limit: int = 2
    eval_steps: int = 50
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = ()
    num_completions_to_log: int = 8
    reward_timeout_s: float = DEFAULT_TIMEOUT_S
    progress: bool = True

    @field_validator("output_dir", mode="before")
    @classmethod
    def _accept_path(cls, value: Any) -> Any:
        return str(Path(value).expanduser()) if isinstance(value, str | Path) else value

    def __post_init__(self) -> None:
        for name in (*_ABOVE_ZERO, *_ZERO_OR_MORE):
            value = getattr(self, name)
            if value is not None and (value < 0 or (value == 0 and name in _ABOVE_ZERO)):
                raise ValueError(f"{name} must be {'above 0' if name in _ABOVE_ZERO else '0 or more'}, got {value}")
        for name, most in (("top_p", 1), ("default_weight_share", 1), ("gamma", MAX_GAMMA)):
            if getattr(self, name) > most:
                raise ValueError(f"{name} must be at most {most:g}, got {getattr(self, name)}")
        if self.method == "grpo-product" and self.reward_weights:
            raise ValueError("a product has no weights; leave reward_weights out with method grpo-product")
        if self.method != "prism" and (self._ablates_branch or not self.negative_branch):
            raise ValueError(f"the ablations belong to method prism; leave them out with {self.method}")
        if self.update == "frontier" and self._ablates_branch:
            raise ValueError("negative_weighting, shared_positive and individual_rollouts need update: branch")

    @property
    def _ablates_branch(self) -> bool:
        return self.shared_positive or self.individual_rollouts or self.negative_weighting != "soft_conjunction"

    @property
    def rule(self) -> str:
        """A baseline's name, or PRISM's update with its default filled in."""
        if self.method != "prism":
            return self.method
        return self.update or ("branch" if self._ablates_branch else "frontier")

    @property
    def backbone_learning_rate(self) -> float:
        return self.learning_rate or (1e-4 if self.lora_rank else 1e-6)

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            max_new_tokens=self.max_completion_length, temperature=self.temperature, top_p=self.top_p, top_k=self.top_k
        )

    def rate_factor(self, step: int) -> float:
        """The share of the full learning rates at `step`, counted from 1."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / max(1, self.max_steps - self.warmup_steps)
        return {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self.lr_scheduler_type]
