"""A short supervised run that teaches a small model a reply format before RL."""

from pathlib import Path
from typing import Any

from datasets import Dataset

from prism_infer import Policy, PrismError
from prism_infer.internal import Group, Location
from prism_rewards import completion_text
from prism_train.learner.learner import Learner
from prism_train.learner.objectives import supervise
from prism_train.rollout.rollouts import Rollouts
from prism_train.run.loop import Loop
from prism_train.settings.config import FREE, WARM, TrainConfig, tagged


def warm_start_config(config: TrainConfig, output_dir: Location) -> TrainConfig:
    """It inherits no setting of the RL method, so every method gets the same warm start."""
    inherited = {name: getattr(config, name) for name in tagged(FREE) | tagged(WARM)}
    if (config.gradient_accumulation_steps or 1) > 1:  # it was chosen for groups, and here a prompt has one reply
        inherited["gradient_accumulation_steps"] = None
    own: dict[str, Any] = {
        "output_dir": str(output_dir),
        "max_steps": config.warm_start_steps,
        "num_train_epochs": None,
        "learning_rate": config.warm_start_learning_rate,
        "lr_scheduler_type": "linear",
        "num_generations": 1,
        "report_to": (),
    }
    return TrainConfig(**inherited | own)


class WarmStart(Loop):
    kind = "warm start"

    def __init__(self, model: Location, dataset: Dataset, config: TrainConfig) -> None:
        super().__init__(model, dataset, config)
        column = config.warm_start_column
        if column not in dataset.column_names:
            raise PrismError(f"the warm start needs a column {column!r} of example replies; set warm_start_column")
        replies = list(self.prompts.dataset[column])
        self._targets = {}
        for number in self.prompts.numbers:
            if not isinstance(replies[number], str | list) or not replies[number]:
                raise PrismError(f"row {number} has no text in {column!r} for the warm start")
            ids = self.tokenizer(completion_text(replies[number]), add_special_tokens=False)["input_ids"]
            self._targets[number] = [*ids, self.tokenizer.eos_token_id][: config.max_completion_length]

    def start(self) -> Learner:
        cluster = self.cluster
        policy = Policy.from_base(self.model, dtype=cluster.dtype, device=cluster.device, **self.hub_options)
        return Learner(policy, supervise, self.config, cluster)

    def collect(self, learner: Learner, step: int) -> Rollouts:
        numbers = self.cluster.share(self.prompts.for_step(step, self.config.prompts_per_step, self.config.seed))
        return Rollouts.unweighted([Group(self.prompts.ids(number), [self._targets[number]]) for number in numbers])


def warm_start(model: Location, dataset: Dataset, config: TrainConfig) -> Path:
    """Run only the warm start of `config`, in its `output_dir`. Returns a model folder for runs to start from."""
    return WarmStart(model, dataset, warm_start_config(config, config.output_dir)).train()
