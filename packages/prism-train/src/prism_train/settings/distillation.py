"""Where distillation's defaults differ from training's."""

from typing import Any

DISTILL_DEFAULTS: dict[str, Any] = {
    "max_steps": 24,
    "prompts_per_step": 16,
    "num_generations": 1,
    "lr_scheduler_type": "linear",
}
BLEND_DEFAULTS: dict[str, Any] = {"method": "blend", "default_weight_share": 0.0, "max_steps": 48}
DISTILL_LORA_LEARNING_RATE = 1e-3
