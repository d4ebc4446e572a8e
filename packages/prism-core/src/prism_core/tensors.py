"""Shape checks and the precision rule that all formulas share."""

import torch
from torch import Tensor


def widen(values: Tensor) -> Tensor:
    """Return `values` in float32, or in float64 if they are so already."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def check_groups(name: str, values: Tensor) -> None:
    if values.ndim != 3 or 0 in values.shape[1:]:
        raise ValueError(f"{name} must have shape [prompts, completions, rewards], got {list(values.shape)}")


def check_shape(name: str, values: Tensor, *allowed: tuple[int, ...]) -> None:
    if tuple(values.shape) not in [tuple(shape) for shape in allowed]:
        expected = " or ".join(str(list(shape)) for shape in allowed)
        raise ValueError(f"{name} must have shape {expected}, got {list(values.shape)}")
