"""A short supervised run that teaches a small model a reply format before RL."""

import logging
from pathlib import Path
from typing import Any

from datasets import Dataset

from prism_infer import PrismError
from prism_infer.internal import Group, Location, Vocabulary, context_length, encode_reply, opened_thought, turn_end_id
from prism_rewards import completion_text
from prism_train.learner.learner import Learner
from prism_train.learner.objectives import supervise
from prism_train.rollout.rollouts import Rollouts
from prism_train.run.earlier import with_recorded_defaults
from prism_train.run.loop import Loop
from prism_train.run.starting_point import Start, StartingPoint
from prism_train.settings.config import FREE, WARM, TrainConfig, tagged

logger = logging.getLogger("prism")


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

    def __init__(self, model: Start | StartingPoint, dataset: Dataset, config: TrainConfig) -> None:
        super().__init__(model, dataset, config)
        if (earlier := self.origin.policy) and len(earlier.mixed) > 1:
            raise PrismError("a warm start would drop the starting policy's steering; set warm_start_steps: 0")
        column = config.warm_start_column
        if column not in dataset.column_names:
            raise PrismError(f"the warm start needs a column {column!r} of example replies; set warm_start_column")
        self._replies = self._encode_replies(column)
        self._end: list[int] = []

    def _encode_replies(self, column: str) -> dict[int, list[int]]:
        """Whole, since a reply without its end would teach the model never to stop."""
        texts, vocabulary = list(self.prompts.dataset[column]), Vocabulary(self.tokenizer)
        replies, context = {}, context_length(self.model_config)
        for number in self.prompts.numbers:
            if not isinstance(texts[number], str | list | int | float) or texts[number] in ("", []):
                raise PrismError(f"row {number} has no text in {column!r} for the warm start")
            prompt = self.prompts.ids(number)
            text = completion_text(texts[number]) if isinstance(texts[number], list) else str(texts[number])
            if (tag := opened_thought(vocabulary, prompt).strip()) and text.lstrip().startswith(tag):
                text = text.lstrip().removeprefix(tag).lstrip()
            replies[number] = encode_reply(self.tokenizer, text)
            if context and len(prompt) + len(replies[number]) >= context:
                raise PrismError(f"row {number} with its {column!r} is over the model's {context} tokens; remove it")
        longest = self.config.max_completion_length
        if self.cluster.is_main and (count := sum(len(ids) >= longest for ids in replies.values())):
            logger.warning(
                "%d of the warm start's %d replies are over max_completion_length=%d. It learns them whole, "
                "but sampling will cut such replies off.",
                *(count, len(replies), longest),
            )
        return replies

    def start(self) -> Learner:
        policy = self.untrained(self.load_start(self.origin))
        self._end = [turn_end_id(self.tokenizer, policy.config.stop_token_ids)]
        return Learner(policy, supervise, self.config, self.cluster)

    def collect(self, learner: Learner, step: int) -> Rollouts:
        numbers = self.cluster.share(self.prompts.for_step(step, self.config.prompts_per_step, self.config.seed))
        return Rollouts.unweighted(
            [Group(self.prompts.ids(number), [self._replies[number] + self._end]) for number in numbers]
        )


def warm_start(model: Location, dataset: Dataset, config: TrainConfig) -> Path:
    """Run only the warm start of `config`, in its `output_dir`. Returns a model folder for runs to start from."""
    return WarmStart(model, dataset, warm_start_config(with_recorded_defaults(config), config.output_dir)).train()
