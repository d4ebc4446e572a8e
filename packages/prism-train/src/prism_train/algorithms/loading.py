"""Finding the algorithm that a config names, and holding any algorithm to its contract."""

import inspect
import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from prism_infer import PrismError
from prism_infer.internal import blame
from prism_rewards.internal import import_reference
from prism_train.algorithms.algorithm import Algorithm
from prism_train.settings.config import TrainConfig


def load_algorithm(config: TrainConfig) -> Algorithm:
    with blame(f"cannot use method {config.method!r}"):
        kind = import_reference(config.algorithm_reference)
        if not (inspect.isclass(kind) and issubclass(kind, Algorithm)):
            raise TypeError("it must be a subclass of prism_train.Algorithm")
        return kind()


def name_of(algorithm: Algorithm) -> str:
    """What a run records as the `method` of an object that was passed to it."""
    if not isinstance(algorithm, Algorithm):
        raise PrismError(f"algorithm must be an instance of a subclass of prism_train.Algorithm, got {algorithm!r}")
    return f"{type(algorithm).__module__}:{type(algorithm).__qualname__}"


def parameters_of(algorithm: Algorithm) -> dict[str, Any]:
    """The constructor's arguments that it keeps under their own names. Call this before it has learned anything."""
    names = inspect.signature(type(algorithm)).parameters
    plain = int | float | str | list | tuple | dict | None
    return {name: value for name in names if isinstance(value := getattr(algorithm, name, object()), plain)}


def checked_coefficients(algorithm: Algorithm, weights: Tensor) -> Tensor:
    """The mixture that samples each prompt, as the engine takes it. -> [B,K]."""
    name, prompts = type(algorithm).__name__, algorithm.config.prompts_per_step
    if isinstance(weights, Tensor) and weights.ndim == 2:
        coefficients = algorithm.coefficients(weights)
        count = len(algorithm.blended or algorithm.branches)
        if coefficients.shape == (prompts, count) and (coefficients.sum(1) - 1).abs().max() < 1e-4:
            return coefficients
    shape = [prompts, len(algorithm.reward_names)]
    raise PrismError(f"{name}.weights must return a tensor of shape {shape}; with branches, each row sums to 1")


def checked_advantages(algorithm: Algorithm, rewards: Tensor, weights: Tensor) -> Tensor:
    """The algorithm's advantages as the learner takes them. -> [B,G,K] or [B,G,1]."""
    advantages, name = algorithm.advantages(rewards.clone(), weights), type(algorithm).__name__
    shapes = [list(rewards.shape[:2]), [*rewards.shape[:2], len(algorithm.branches)]]
    found = list(advantages.shape) if isinstance(advantages, Tensor) else type(advantages).__name__
    if found not in shapes:
        raise PrismError(f"{name}.advantages must return a tensor of shape {shapes[0]} or {shapes[1]}, got {found}")
    if not advantages.isfinite().all():
        raise PrismError(f"{name}.advantages returned NaN or infinity; allow for constant groups and missing rewards")
    return advantages.detach().float().reshape(*shapes[0], -1)


def copy_state(algorithm: Algorithm) -> Mapping[str, Any]:
    """The state as a checkpoint would give it back, so that one which could not be resumed from is refused early."""
    file = io.BytesIO()
    try:
        torch.save(algorithm.state_dict(), file)
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise PrismError(
            f"{type(algorithm).__name__}.state_dict may hold only tensors, numbers, strings, lists and dicts"
        ) from error
