"""Every training setting. Where TRL's GRPOConfig has the same one, it has the same name."""

import dataclasses
import enum
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import ConfigDict, Field, field_validator
from pydantic.dataclasses import dataclass

from prism_infer import PrismError, Sampling
from prism_infer.internal import DEFAULT_BATCH_SIZE, DEFAULT_GAMMA, MAX_GAMMA
from prism_rewards.internal import DEFAULT_TIMEOUT_S

DEFAULT_STEPS = 100

Tracker = Literal["tensorboard", "wandb"]

# The built-in algorithms are found as a user's own is, by a reference. `method: prism` has two, chosen by `update`.
UPDATES = {"branch": "prism_train.algorithms.prism:Prism", "frontier": "prism_train.algorithms.frontier:Frontier"}
METHODS = {
    "blend": "prism_train.algorithms.blend:Blend",
    "grpo-sum": "prism_train.algorithms.grpo_sum:GrpoSum",
    "grpo-product": "prism_train.algorithms.grpo_product:GrpoProduct",
    "gdpo": "prism_train.algorithms.gdpo:Gdpo",
    "gd2po": "prism_train.algorithms.gd2po:Gd2po",
}


class Tag(enum.Enum):
    """What else is true of a setting, written beside its type."""

    FREE = "it leaves what is learned alone, so a run may resume with another value"
    RL = "only RL reads it, so distillation does not offer it"
    WARM = "the warm start inherits it, as it does the free ones"


FREE, RL, WARM = Tag
ABOVE_ZERO, ZERO_OR_MORE = Field(gt=0), Field(ge=0)


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid", allow_inf_nan=False))
class TrainConfig:
    """How to train.

    Args:
        output_dir: The run folder. A run that is already there is resumed.
        method: prism, our blend, a baseline (grpo-sum, grpo-product, gdpo, gd2po), or your own Algorithm as
            file.py:Class.
        max_steps: A step is one batch of rollouts and all updates on it. By default, what `num_train_epochs` takes,
            or else 100.
        num_train_epochs: Passes over the prompts, rounded up to whole steps. `max_steps` overrides it, as in TRL.
        prompts_per_step: Over all ranks, whose number must divide it.
        num_generations: Completions per prompt.
        max_prompt_length: In tokens, after the chat template. By default, what the model's context leaves.
        overlong_prompts: Stop before training, or drop them and say how many.
        tools_column: If the data has it, a row's tools go to the chat template. With null only rewards get them.
        tools: OpenAI's list, for every prompt that has none of its own.
        system_prompt: For every prompt that has no system message. It is written into the saved chat template.
        chat_template_kwargs: The template's own variables, such as enable_thinking; a column of this name overrides
            them. They are written into the saved template as its defaults.
        chat_template: Jinja, or a file of it, in place of the model's.
        raw_prompts: A string prompt is text as it stands, as in TRL, and not a user's message. If this is left out, a
            string that the template has already rendered is refused.
        reward_weights: A weight for every reward: a baseline's trade-off, or the default one. Equal if left out.
        always_on: Rewards, such as a format, that keep their share of `reward_weights` at every weighting. Requests
            give no weight for them.
        update: "branch", the default, is PRISM as in the paper, and "frontier" is ours. A stored run keeps its own.
        weight_concentration: Of the Dirichlet that draws each prompt's weights; null always uses `reward_weights`.
            By default null for PRISM, and 0.5 for frontier and blend.
        default_weight_share: Of the prompts, which use `reward_weights` and not a draw. More favours the default
            trade-off, and less widens the range of steering.
        gd2po_threshold: How far a completion's rewards must agree for GD2PO to keep it. 1 is its Hard rule, and less
            its SNR rule.
        gamma: The negative branch's weight.
        negative_weighting: How failures are combined for the negative branch.
        shared_positive: Ablation: one positive branch, trained on the GDPO advantage.
        negative_branch: Ablation, if false: no negative branch.
        individual_rollouts: Ablation: prompts are dealt to the branches, each of which samples and learns alone.
        insert_prefix: Put the prefix after the prompt, starting as a newline, as the paper does. Otherwise it is the
            prompt's own last tokens, and training starts exactly as the base model.
        prefix_length: How many tokens carry offsets. By default the template's closing tokens, or 1 if inserted.
        mini_batch_size: Completions in one update, over all ranks. By default the whole step's.
        num_iterations: Passes over a step's rollouts.
        loss_type: What the tokens' losses are divided by, as in TRL: all tokens (dapo), their own completion's (grpo),
            or the most that completions may have (dr_grpo).
        importance_sampling_level: With sequence, as in GSPO, a completion's tokens share their ratios' geometric mean.
        mask_truncated_completions: Learn nothing from those that were cut off. They still count in their group.
        beta: Weight of the KL to the policy at the start.
        use_bias_correction_kl: Multiply each token's KL by its ratio, as TRL does by default.
        warmup_ratio: Of the steps, unless `warmup_steps` is given.
        learning_rate: By default 1e-4 with LoRA and 1e-6 without.
        prefix_learning_rate: For the branches' offsets, in standard deviations of the embeddings. With null they
            learn at `learning_rate`, unscaled, as in the paper.
        blend_learning_rate: For the rewards' adapters of a blend.
        max_grad_norm: Applied to the backbone and to each branch's offsets separately; 0 is off.
        lora_rank: 0 trains all weights.
        lora_alpha: By default twice the rank.
        lora_dropout: In the update only; sampling and old log-probs have none.
        lora_target_modules: By default every linear layer but the head.
        blend_rank: Of each reward's adapter in a blend, on the same layers.
        base_model: Where the base of `model` is, if that is an adapter and its base has moved.
        model_revision: Of a hub model. The commit that it stands for is recorded, and a resumed run must have it.
        dtype: By default bfloat16 where the hardware has it. Updates always accumulate in float32.
        distributed: What ranks started by torchrun or accelerate launch use.
        gradient_accumulation_steps: Slices of a rank's completions in one update. By default as few as fit in
            memory, by their tokens.
        gradient_checkpointing: By default, in the updates whose slices would not fit without it.
        max_batch_size: Completions decoded at once on each rank.
        kv_budget_gb: KV cache for rollouts. By default half of what the update leaves of a GPU, or 4 on a CPU.
        warm_start_steps: Supervised steps on `warm_start_column` before RL, the same for every method.
        eval_steps: How often to score the evaluation prompts. The last step always does.
        run_name: For W&B, and for verl's scorers. By default the folder's name.
        callbacks: transformers' TrainerCallback classes, each as file.py:Class.
        push_to_hub: Upload the policy when the run ends.
        hub_model_id: By default the folder's name, under your account.
        reward_timeout_s: For one call of one reward.
        allow_changed_rewards: Resume although a reward, or your own algorithm's code, has changed. run.json keeps both.
    """

    output_dir: Annotated[str, FREE]
    method: Annotated[str, RL] = "prism"
    max_steps: Annotated[int | None, ABOVE_ZERO, FREE] = None
    num_train_epochs: Annotated[float | None, ABOVE_ZERO, FREE] = None
    seed: Annotated[int, WARM] = 0

    prompts_per_step: Annotated[int, ABOVE_ZERO, WARM] = 8
    num_generations: Annotated[int, ABOVE_ZERO] = 8
    max_completion_length: Annotated[int, ABOVE_ZERO, WARM] = 512
    max_prompt_length: Annotated[int | None, ABOVE_ZERO, WARM] = None
    overlong_prompts: Annotated[Literal["error", "drop"], WARM] = "error"
    tools_column: Annotated[str | None, RL, WARM] = "tools"
    tools: Annotated[list[dict[str, Any]] | None, RL, WARM] = None
    system_prompt: Annotated[str | None, RL, WARM] = None
    chat_template_kwargs: Annotated[dict[str, Any] | None, RL, WARM] = None
    chat_template: Annotated[str | None, FREE, RL] = None  # the prompts' tokens show a change in these two
    raw_prompts: Annotated[bool | None, FREE] = None
    temperature: Annotated[float, ABOVE_ZERO] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, ZERO_OR_MORE] = 0

    reward_weights: Annotated[dict[str, float] | None, RL] = None
    always_on: Annotated[tuple[str, ...], RL] = ()
    update: Annotated[Literal["branch", "frontier"] | None, RL] = None
    weight_concentration: Annotated[float | Literal["auto"] | None, RL] = "auto"
    default_weight_share: Annotated[float, Field(ge=0, le=1), RL] = 0.5
    gd2po_threshold: Annotated[float, Field(ge=0, le=1), RL] = 1.0
    gamma: Annotated[float, Field(ge=0, le=MAX_GAMMA), RL] = DEFAULT_GAMMA
    negative_weighting: Annotated[Literal["soft_conjunction", "max", "logavgexp", "mean"], RL] = "soft_conjunction"
    shared_positive: Annotated[bool, RL] = False
    negative_branch: Annotated[bool, RL] = True
    individual_rollouts: Annotated[bool, RL] = False
    insert_prefix: Annotated[bool, RL] = False
    prefix_length: Annotated[int | None, ABOVE_ZERO, RL] = None

    mini_batch_size: Annotated[int | None, ABOVE_ZERO] = None
    num_iterations: Annotated[int, ABOVE_ZERO] = 1
    epsilon: Annotated[float, ABOVE_ZERO, RL] = 0.2
    epsilon_high: Annotated[float | None, ABOVE_ZERO, RL] = None
    loss_type: Annotated[Literal["dapo", "grpo", "dr_grpo"], RL] = "dapo"
    importance_sampling_level: Annotated[Literal["token", "sequence"], RL] = "token"
    mask_truncated_completions: Annotated[bool, RL] = False
    beta: Annotated[float, ZERO_OR_MORE, RL] = 0.0
    use_bias_correction_kl: Annotated[bool, RL] = False
    adam_beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    adam_epsilon: Annotated[float, ABOVE_ZERO] = 1e-8
    optim: Literal["adamw", "sgd"] = "adamw"
    learning_rate: Annotated[float | None, ABOVE_ZERO] = None
    prefix_learning_rate: Annotated[float | None, ZERO_OR_MORE, RL] = 2e-2
    blend_learning_rate: Annotated[float, ABOVE_ZERO] = 1e-3
    lr_scheduler_type: Literal["constant", "constant_with_warmup", "linear", "cosine"] = "constant"
    warmup_steps: Annotated[int, ZERO_OR_MORE] = 0
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    weight_decay: Annotated[float, ZERO_OR_MORE] = 0.0
    max_grad_norm: Annotated[float, ZERO_OR_MORE] = 1.0

    lora_rank: Annotated[int, ZERO_OR_MORE, WARM] = 16
    lora_alpha: Annotated[int | None, ABOVE_ZERO, WARM] = None
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    lora_target_modules: Annotated[list[str] | None, WARM] = None
    blend_rank: Annotated[int, ABOVE_ZERO] = 4
    base_model: Annotated[str | None, FREE, RL] = None
    model_revision: Annotated[str | None, FREE, RL] = None  # the commit that it stands for may not change
    trust_remote_code: Annotated[bool, FREE] = False
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], WARM] = "auto"
    use_cpu: Annotated[bool, FREE] = False
    distributed: Annotated[Literal["ddp", "zero1", "zero2", "zero3"], WARM] = "ddp"
    gradient_accumulation_steps: Annotated[int | None, ABOVE_ZERO, FREE] = None
    gradient_checkpointing: Annotated[bool | None, FREE] = None
    max_batch_size: Annotated[int, ABOVE_ZERO, FREE] = DEFAULT_BATCH_SIZE
    kv_budget_gb: Annotated[float | None, ABOVE_ZERO, FREE] = None

    warm_start_steps: Annotated[int, ZERO_OR_MORE, RL] = 0
    warm_start_learning_rate: Annotated[float, ABOVE_ZERO, RL] = 5e-4
    warm_start_column: Annotated[str, RL, WARM] = "completion"

    save_steps: Annotated[int, ABOVE_ZERO, FREE] = 50
    save_total_limit: Annotated[int, ABOVE_ZERO, FREE] = 2
    eval_steps: Annotated[int, ABOVE_ZERO, FREE, RL] = 50
    report_to: Annotated[tuple[Tracker, ...] | Tracker | Literal["none"], FREE] = ()
    run_name: Annotated[str | None, FREE] = None
    callbacks: Annotated[tuple[str, ...], FREE, RL] = ()
    push_to_hub: Annotated[bool, FREE, RL] = False
    hub_model_id: Annotated[str | None, FREE, RL] = None
    hub_private_repo: Annotated[bool, FREE, RL] = True
    num_completions_to_log: Annotated[int, ZERO_OR_MORE, FREE, RL] = 8
    reward_timeout_s: Annotated[float, ABOVE_ZERO, FREE] = DEFAULT_TIMEOUT_S
    allow_changed_rewards: Annotated[bool, FREE, RL] = False
    progress: Annotated[bool, FREE] = True

    @field_validator("output_dir", mode="before")
    @classmethod
    def _accept_path(cls, value: Any) -> Any:
        return str(Path(value).expanduser()) if isinstance(value, str | Path) else value

    @field_validator("weight_concentration")
    @classmethod
    def _above_zero(cls, value: Any) -> Any:
        if isinstance(value, float) and value <= 0:
            raise ValueError("Input should be greater than 0, null or auto")
        return value

    def __post_init__(self) -> None:
        if self.method not in ("prism", *METHODS) and ":" not in self.method:
            raise ValueError(
                f"unknown method {self.method!r}; choose from prism, {', '.join(METHODS)}, or give file.py:Class"
            )
        if self.method == "grpo-product" and self.reward_weights:
            raise ValueError("a product has no weights; leave reward_weights out with method grpo-product")
        if self.method != "prism" and (self.ablates_branch or not self.negative_branch):
            raise ValueError(f"the ablations belong to method prism; leave them out with {self.method}")
        if self.update == "frontier" and self.ablates_branch:
            raise ValueError("negative_weighting, shared_positive and individual_rollouts need update: branch")
        if self.lora_dropout and not self.lora_rank:
            raise ValueError("lora_dropout needs LoRA; set it to 0 with lora_rank: 0")
        completions = self.prompts_per_step * self.num_generations
        if self.mini_batch_size and (completions % self.mini_batch_size or self.mini_batch_size % self.num_generations):
            raise ValueError(
                f"mini_batch_size counts completions: it must be a multiple of num_generations={self.num_generations} "
                f"that divides a step's {completions}, got {self.mini_batch_size}"
            )

    @property
    def ablates_branch(self) -> bool:
        return self.shared_positive or self.individual_rollouts or self.negative_weighting != "soft_conjunction"

    @property
    def rule(self) -> str:
        """PRISM's update with its default filled in, or any other method's name."""
        if self.method != "prism":
            return self.method
        return self.update or "branch"

    @property
    def algorithm_reference(self) -> str:
        return (UPDATES | METHODS).get(self.rule, self.method)

    @property
    def backbone_learning_rate(self) -> float:
        return self.learning_rate or (1e-4 if self.lora_rank else 1e-6)

    @property
    def concentration(self) -> float | None:
        """`weight_concentration` with its default filled in. None means one fixed mixture."""
        if self.weight_concentration == "auto":
            return None if self.rule == "branch" else 0.5
        return self.weight_concentration

    @property
    def trackers(self) -> list[str]:
        given = [self.report_to] if isinstance(self.report_to, str) else self.report_to
        return [name for name in given if name != "none"]

    @property
    def warmup(self) -> int:
        """In steps, once `max_steps` is known."""
        return self.warmup_steps or math.ceil(self.warmup_ratio * (self.max_steps or DEFAULT_STEPS))

    @property
    def prompts_per_update(self) -> int:
        return self.mini_batch_size // self.num_generations if self.mini_batch_size else self.prompts_per_step

    @property
    def updates_per_step(self) -> int:
        return self.num_iterations * self.prompts_per_step // self.prompts_per_update

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            max_new_tokens=self.max_completion_length,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            skip_special_tokens=False,  # rewards see all that was generated
        )

    def steps_for(self, prompts: int) -> int:
        """The length of a run over that many prompts."""
        if self.max_steps or not self.num_train_epochs:
            return self.max_steps or DEFAULT_STEPS
        return max(1, math.ceil(round(self.num_train_epochs * prompts / self.prompts_per_step, 6)))

    def resolved(self) -> dict[str, Any]:
        """The settings as a run records them, with the defaults that depend on other settings filled in."""
        return dataclasses.asdict(self) | {
            "learning_rate": self.backbone_learning_rate,
            "update": self.rule if self.method == "prism" else None,
            "weight_concentration": self.concentration,
            "warmup_steps": self.warmup,
        }


@functools.cache
def tagged(tag: Tag) -> frozenset[str]:
    hints = get_type_hints(TrainConfig, include_extras=True)
    return frozenset(name for name, hint in hints.items() if tag in getattr(hint, "__metadata__", ()))


def check_always_on(config: TrainConfig, weights: Mapping[str, float]) -> None:
    """`weights` has every reward's. It needs no torch, so that a dry run can call it."""
    for name in config.always_on:
        if name not in weights:
            raise PrismError(f"always_on names {name!r}, which is no reward; choose from {', '.join(weights)}")
        if not weights[name]:
            raise PrismError(f"{name!r} is in always_on, so its weight in reward_weights must be above 0")
    others = [weight for name, weight in weights.items() if name not in config.always_on]
    if config.method == "blend" and len(others) < 2:
        raise PrismError("blend trades rewards off, so it needs two or more besides always_on; for one, use gdpo")
    if not any(others):
        raise PrismError("always_on leaves no reward with any weight to steer by; take one out of it")
