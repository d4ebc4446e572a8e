"""How much of a device's memory the KV cache may take."""

import math

import torch

from prism_infer.errors import PrismError
from prism_infer.model.features import folds, kv_shape
from prism_infer.policy.weights import PolicyWeights

CPU_KV_BUDGET_GB = 4.0


def free_gb(device: torch.device) -> float:
    """Of a GPU. What torch has reserved and does not use counts as free."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + idle) / 1e9


def rows_in_budget(policy: PolicyWeights, row_entries: int, budget_gb: float | None) -> float:
    """How many requests of that size fit if they share nothing."""
    model = policy.model
    if budget_gb is None:
        budget_gb = free_gb(model.device) / 2 if model.device.type == "cuda" else CPU_KV_BUDGET_GB
    copies = 1 if folds(model) else len(policy.offsets)  # plain rows repeat the stem
    row_gb = 2 * math.prod(kv_shape(model)) * model.dtype.itemsize * row_entries * copies / 1e9
    if not row_gb <= budget_gb:
        raise PrismError(
            f"one request needs {row_gb:.3g} GB of KV cache, over the budget of {budget_gb:.3g} GB; "
            "allow fewer tokens or raise kv_budget_gb"
        )
    return budget_gb / row_gb
