"""Calling transformers' `TrainerCallback`s, on every rank, as its trainers do."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase, TrainerCallback, TrainerControl, TrainerState

from prism_infer import PrismError
from prism_infer.internal import blame
from prism_rewards.internal import import_reference
from prism_train.ranks.cluster import Cluster
from prism_train.settings.config import TrainConfig

EVENTS = ("on_train_begin", "on_step_begin", "on_step_end", "on_log", "on_save", "on_evaluate", "on_train_end")
_WISHES = ("should_training_stop", "should_save", "should_evaluate")


class Callbacks:
    """What any rank's callback asks for holds for all."""

    def __init__(self) -> None:
        self._callbacks: list[TrainerCallback] = []

    def add(self, given: Any) -> None:
        """An instance, a class, or a class as file.py:Class."""
        with blame(f"cannot use the callback {given!r}"):
            kind = import_reference(given) if isinstance(given, str) else given
            callback = kind() if isinstance(kind, type) else kind
        if not isinstance(callback, TrainerCallback):
            raise PrismError(f"a callback must be one of transformers' TrainerCallback, got {given!r}")
        own = [
            name
            for name in vars(TrainerCallback)
            if getattr(type(callback), name) is not getattr(TrainerCallback, name)
        ]
        if unheard := [name for name in own if name.startswith("on_") and name not in EVENTS]:
            raise PrismError(f"{type(callback).__name__}.{unheard[0]} would never be called; use {', '.join(EVENTS)}")
        self._callbacks.append(callback)

    def begin(
        self,
        cluster: Cluster,
        config: TrainConfig,
        model: nn.Module,
        tokenizer: PreTrainedTokenizerBase,
        prompts: int,
        done: int,
    ) -> None:
        self._cluster, self._config, self._given = cluster, config, {"model": model, "processing_class": tokenizer}
        self._epochs_per_step, self._control = config.prompts_per_step / prompts, TrainerControl()
        self._state = TrainerState(global_step=done, max_steps=config.max_steps, epoch=done * self._epochs_per_step)
        self._state.is_world_process_zero = cluster.is_main
        self._state.is_local_process_zero = cluster.accelerator.is_local_main_process
        self.call("on_train_begin")

    def end_step(self, step: int, metrics: Mapping[str, Any]) -> TrainerControl:
        self._state.global_step, self._state.epoch = step, step * self._epochs_per_step
        self._control.should_save = self._control.should_evaluate = False
        self.call("on_step_end")
        if self._callbacks:
            self._state.log_history.append(dict(metrics))
        return self.call("on_log", logs=dict(metrics))

    def call(self, event: str, **details: Any) -> TrainerControl:
        def call_all() -> list[bool]:
            for callback in self._callbacks:
                arguments = (self._config, self._state, self._control)
                self._control = getattr(callback, event)(*arguments, **self._given, **details) or self._control
            return [bool(getattr(self._control, wish)) for wish in _WISHES]

        for wish, *asked in zip(_WISHES, *self._cluster.together(call_all), strict=True) if self._callbacks else ():
            setattr(self._control, wish, any(asked))
        return self._control
